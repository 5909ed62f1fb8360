"""Read and write Zarr 2 and 3 stores."""
