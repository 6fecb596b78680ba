"""What ``make demo`` shows. Each chapter is a module whose ``tell`` also runs as a test."""
