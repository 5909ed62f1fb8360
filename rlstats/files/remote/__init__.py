"""Object stores, web servers and the Hugging Face Hub, as a `Location`. It is imported only for a URL."""
