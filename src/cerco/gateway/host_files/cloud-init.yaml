#cloud-config
# One tenant's Cerco gateway, on a Debian 12 or later server of its own.
package_update: true
package_upgrade: true
packages: {packages}
ssh_pwauth: false
users:
  - default
  - name: cerco
    system: true
    homedir: /var/lib/cerco
    shell: /usr/sbin/nologin
write_files:
{files}runcmd:
{commands}
