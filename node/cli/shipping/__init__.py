"""`peerloom build-sidecar`, and the program that it builds."""
