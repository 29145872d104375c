"""Speed and memory beside the peers. Run each as `python -m benchmarks.NAME`, with nothing else running."""
