"""The settings of srt, Anthropic's sandbox runtime. `keys` lists every key.

With no rule, srt reads everything, writes nothing and passes every variable, and so does the
imported policy. Then:

- `denyRead` and `allowRead` become `files.deny` and `.read`. On the same path, `allowRead` wins.
- `allowWrite` and `denyWrite` become `files.write` and `.read`. `denyWrite` beats deeper grants
  too, as srt documents, although on Linux srt ignores one that no grant covers. There, an
  `allowRead` inside a `denyRead` makes the grants beneath it read-only.
- The names that srt always keeps read-only, such as .bashrc, become `files.read`.
- A glob in a deny stays a glob, unless the entry is {"path": ..., "literal": true}. A glob or a
  link in a grant is a loss, but a final /** is no glob.
- A `default` of "allow" becomes `write = ["/"]`, and `allowGitConfig` the `git-config` preset.
- `allowedDomains` becomes `network.allow`, and `deniedDomains` and `deniedResolvedAddresses` become
  `network.deny`. So do `allowWrite` and `denyRead` under `network`, for a whole host. Any other
  rule on a request's method or path is a loss.
- On macOS, `allowUnixSockets` becomes `network.sockets`, and `allowLocalPorts` localhost:PORT.
  Elsewhere srt ignores them. `allowLocalBinding` is a loss, except on Linux.
- `enableWeakerNetworkIsolation` becomes `network.services = ["trustd"]`.
- Under `credentials`, a denied variable becomes an empty one, and a denied file `files.deny`. A
  variable that is masked whole, for named hosts, becomes `[[credentials]]`. Any other mask is a
  loss, and the secret is withheld.
- `httpProxyPort`, `socksProxyPort`, `parentProxy`, `stripResponseHeaders` and `refuseOpaqueTunnels`
  are losses after which no host is allowed. `mitmProxy`, `allowAllUnixSockets`, `allowAppleEvents`
  and `allowNestedUserNamespaces` are losses too.
"""
