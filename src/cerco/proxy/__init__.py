"""The only way out of a sandbox: a proxy in the host process, with a thread per connection.

A connection passes through these modules, in this order:

1. `listeners` accepts it, at the proxy's port or at one that `sandbox_listeners` has opened.
2. `client_connection` learns where it is heading, and which protocol it speaks.
3. `dialler` judges that endpoint and its addresses by the policy, and connects.
4. `name_checks` refuses a TLS server name or a Host header that names another host.
5. `tunnel` moves the bytes unread. For HTTP, `web` instead judges each request, `vault` adds its
   credential, and `forward` passes it on. TLS is decrypted only for a host that has a credential.

Any step may raise `RefusedError`. Nothing here is imported by a run that has no network rules.
"""
