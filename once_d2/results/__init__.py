"""Detection results, and their conversion to merged labels, reports, counts and annotated images."""
