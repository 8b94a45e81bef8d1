"""A daemon's own web server: the dashboard, metrics and health checks."""
