"""What the monitor and the gateway have in common: an HTTP server, security headers, and the style of their pages."""
