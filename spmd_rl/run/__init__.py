"""What jobs keep on disk and show on screen: checkpoints, metrics, samples, exports, journals, progress."""
