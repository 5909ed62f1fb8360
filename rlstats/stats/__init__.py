"""The arithmetic of statistics and normalizers. Nothing here sees a path, a worker or a rank."""
