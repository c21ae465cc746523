"""Converting images and records to model inputs, with and without augmentation."""
