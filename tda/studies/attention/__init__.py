"""The experiments of "Artificial Text Detection via Examining the Topology of Attention Maps"."""
