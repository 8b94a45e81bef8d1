"""What an operator needs around a daemon: logs, health, metrics, diagnosis and a service unit."""
