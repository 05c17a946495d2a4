"""Collective operations: what each is, and which calls on different ranks are the same one."""
