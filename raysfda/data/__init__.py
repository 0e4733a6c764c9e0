"""Domain readers, the image store, the cache and batched augmentation."""
