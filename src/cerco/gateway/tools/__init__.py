"""What each kind of tool does, once the layers have let a call through."""
