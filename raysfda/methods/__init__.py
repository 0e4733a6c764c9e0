"""One module for each method, and the components that methods share."""
