"""RLDS datasets, as TensorFlow Datasets writes them to TFRecord files."""
