"""Stage 2, partition: divides a graph into parts, each of which is a launch. Equal parts share one program."""
