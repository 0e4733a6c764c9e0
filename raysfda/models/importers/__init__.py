"""One importer for each family of model files. Each returns a `Classifier` and the `Template` of its files."""
