"""What a policy says, and what that means for one access. Only `loader` touches the disk."""
