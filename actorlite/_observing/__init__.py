"""What a program can record about its runtime: traces and metrics."""
