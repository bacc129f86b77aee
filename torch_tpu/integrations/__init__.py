"""An adapter for each library: it uses the library's extension points, and wrapt where there are none."""
