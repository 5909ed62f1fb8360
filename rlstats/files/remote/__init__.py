"""Object stores, web servers and the Hugging Face Hub, as a `Location`. Imported on meeting a URL."""
