// One group term whose first column is the intercept, hierarchically centered or non-centered.
#include nu_prior.stan
data {
  int n;
  int p;
  int level_count;
  int q;
  int is_centered;
  int has_row_design;
  matrix[n, p] Q;  // If centered, the part of the design that the term does not span in a level.
  matrix[level_count * q, p] level_design;  // The coefficients of the other part.
  array[q] vector[n] Z;  // Whitened, so that the prior is on the factor below.
  array[n] int level;
  vector[n] y;
  real nu_min;
}
transformed data {
  real spread = inv_sqrt(n);
}
parameters {
  vector[p] theta;
  matrix[level_count, q] effects;
  vector[q] log_diagonal;
  vector[choose(q, 2)] below_diagonal;
  real<multiplier=spread> log_sigma;
  real<offset=1, multiplier=3 * spread> log_gap;
}
model {
  real nu = nu_min + exp(log_gap);
  matrix[q, q] L = diag_matrix(exp(log_diagonal));
  matrix[level_count, q] u;
  for (i in 1:q) {
    for (j in 1:i - 1) L[i, j] = below_diagonal[choose(i - 1, 2) + j];
    target += (q - i + 1) * log_diagonal[i];
  }
  vector[q] eigenvalues = eigenvalues_sym(tcrossprod(L / exp(log_sigma)));
  for (i in 2:q) target += -sum(log(eigenvalues[i] + head(eigenvalues, i - 1)));
  target += -0.5 * sum(log1p(eigenvalues)) - square(q) * log_sigma
            + independence_jeffreys(nu) + log_gap;
  if (is_centered) {
    u = effects;
    to_vector((u - to_matrix(level_design * theta, level_count, q)) * inverse(L)') ~ std_normal();
    target += -level_count * sum(log_diagonal);
  } else {
    u = effects * L';
    to_vector(effects) ~ std_normal();
  }
  vector[n] mu = (Z[1, 1] * col(u, 1))[level];
  for (j in 2:q) mu += col(u, j)[level] .* Z[j];
  if (has_row_design) mu += Q * theta;
  y ~ student_t(nu, mu, exp(log_sigma));
}
