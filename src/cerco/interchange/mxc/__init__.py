"""The configurations of Microsoft's MXC, from 0.6 to 1.0. `keys` lists every key.

An import starts from the `strict` preset, with denies for what that shows and MXC does not, such as
/opt, /usr/local and the repository around the workspace. It takes a lifecycle request only in its
`provision` phase. Then:

- `readwritePaths`, `readonlyPaths` and `deniedPaths` become `files.write`, `.read` and `.deny`. On
  macOS and Windows a deny also beats deeper grants. A relative path, a whole drive or a `*` is a
  loss.
- `egress.allow`, `egress.deny`, `allowedHosts` and `blockedHosts` become `network.allow` and
  `.deny`, for TCP and less each `except`. An allow without ports means 80 and 443. A wide range
  does not open loopback. A default of "allow", UDP, ICMP, `ingress`, `allowLocalNetwork`, `proxy`
  and `networkProxy` are losses, as is an allow of over 64 ports in a row. A deny of ports in a row
  that comes to over 1,024 rules denies every port. A blocked name leaves out the allowed addresses,
  as a loss, since the name could be reached by its address.
- `process.env` and `.timeout` become `env.set` and `process.timeout`. PATH defaults to MXC's.
- `ui` becomes `display = "host"` if windows, the whole clipboard and input are all granted on macOS
  or Windows. Granting only some is a loss.
- `wslc.cpuCount`, `.memoryMb`, `.gpu` and `.portMappings` become `process.cpu`, `.memory`,
  `.devices` and, where both ports are the same, `network.publish`.
- `capabilities`, `keychainAccess`, `profileOverride` and Mach services but trustd are losses.
  `internetClient` is none if there is a `network` section, which then decides.

An export is resolved for this machine, with presets, protections, the person's config and the
ceiling. MXC fails on a missing path, so it lists only what exists. Then:

- File rules, sockets and `deny_exec` become the three lists, with each system folder and toolchain
  that is shown. `read = ["/"]` becomes each entry of /. Globs are a loss.
- Addresses and ranges become `egress.allow` for TCP, less denies and metadata addresses. Names,
  `*`, localhost, registries, credentials and `publish` are losses.
- `env.set` and the variables that presets pass become `process.env`, with today's values.
  `env.pass` is a loss, so that no secret is written to the file.
- `process.timeout` is kept. Other limits, devices, displays, services and `git-config` are losses.
- An agent's preset keeps its hidden and read-only paths and its fixed variables. Its key, host,
  state folder and first settings are losses.
"""
