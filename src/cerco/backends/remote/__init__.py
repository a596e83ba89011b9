"""What is shared by the sandboxes whose commands another of Cerco's processes runs."""
