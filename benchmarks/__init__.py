"""Speed comparisons with Stan and Bambi, the coverage study, and a sweep over public data sets."""
