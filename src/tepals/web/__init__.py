"""What the monitor and the gateway share: an HTTP server, its headers, and the look of their pages."""
