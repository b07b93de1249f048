"""What row kernels share: the walk over rows and hubs, and the tiles of features."""
