"""The `microvm` backend: QEMU inside the bubblewrap backend, and the same init in its guest.

    Cerco, the guard and the proxy
      bubblewrap, Landlock and seccomp: the policy's view, and no network
        QEMU and its 9p file server: no network device, disk or monitor
          the guest's kernel
            a relay, at the other end of one virtio port
            the init and the commands: the person's user, no capabilities, the usual seccomp filter

The rules for files and the network are enforced outside the guest, so they hold against its root.
Limits and timeouts are enforced inside it. The host trusts nothing that the guest sends, and a
malformed message ends the machine.
"""
