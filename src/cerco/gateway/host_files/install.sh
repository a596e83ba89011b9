#!/bin/sh
# Installs or upgrades Cerco from a wheel's path or URL, and starts the gateway.
#
# Each release gets a folder of its own, and one link chooses among them. The release that is
# serving is not touched until the new one has passed its check, and is put back if that one then
# does not come up. DESTDIR moves every path, as it does for make.
set -eu
case "${1:?usage: cerco-gateway-install WHEEL}" in
  https://*) wheel=$1 ;;
  *) wheel=file://$(realpath -e "$1") ;;
esac
root=${DESTDIR:-}
data=$root/srv/cerco releases=$root/opt/cerco-releases link=$root/usr/local/bin/cerco
backup=$root/var/lib/cerco/before-upgrade.tar.gz
old=$(readlink -e "$link" || true)

# With the account, the home and the secret variables that the service has.
as_the_gateway() {
  systemd-run --quiet --wait --pipe --collect --uid=cerco --gid=cerco \
    --property=EnvironmentFile=-"$data/secrets/environment" "$@"
}

comes_up() {
  for _ in $(seq 60); do
    curl --silent --fail --noproxy '*' --max-time 5 --output /dev/null \
      http://127.0.0.1:8080/healthz && return
    sleep 1
  done
  return 1
}

switch_to() {
  ln -sfn "$1" "$link.new"
  mv -fT "$link.new" "$link"
  systemctl restart cerco-gateway
}

umask 022
mkdir -p "$releases"
release=$(mktemp -d "$releases/$(date -u +%Y%m%d-%H%M%S)-XXXX")
chmod 755 "$release"
new=$release/bin/cerco
trap 'rm -rf "$release"; echo "Nothing was installed, and what was there is unchanged." >&2' EXIT
python3 -m venv "$release"
"$release/bin/pip" install "cerco[gateway] @ $wheel"
if [ -n "$old" ]; then
  as_the_gateway "$new" gateway check "$data" --backend bubblewrap
  [ ! -e "$data/state/gateway.sqlite3" ] || as_the_gateway "$new" gateway backup "$data" "$backup"
fi
trap - EXIT

systemctl daemon-reload
systemctl enable cerco-gateway
if switch_to "$new" && comes_up; then
  for each in "$releases"/*; do
    case "$each/bin/cerco" in "$new" | "$old") ;; *) rm -rf "$each" ;; esac
  done
  echo "The gateway is serving, from $release."
  exit
fi
echo "The new release did not come up. See: journalctl -u cerco-gateway" >&2
# An older release refuses a database that the new one has migrated. Putting back the backup
# unasked could repeat a payment, so then the new release stays.
if [ -n "$old" ] && as_the_gateway "$old" gateway check "$data" >/dev/null; then
  switch_to "$old"
  echo "The earlier release is back in place." >&2
fi
exit 1
