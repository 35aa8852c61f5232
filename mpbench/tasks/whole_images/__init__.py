"""What segmentation and detection share: models that take whole images, and name their outputs."""
