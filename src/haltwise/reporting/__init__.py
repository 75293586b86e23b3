"""Tables, charts and the offline page. All of it is drawn from results, and computes none."""
