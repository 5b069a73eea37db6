"""What makes a training step: Lightning's Trainer, the precision, compiling and several devices."""
