"""The actor's side of a call: booting, the mailbox, the runner and introspection."""
