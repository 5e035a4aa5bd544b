"""What differs between model architectures, and the trial that shows whether one can be split."""
