"""The process of `peerloom run`, in any role: its settings, its start and stop, and the operator's tools."""
