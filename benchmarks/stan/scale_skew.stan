// A linear model for log(sigma) or two-piece errors. Q is orthonormal, and so is the centered W.
// Two-piece errors are located at their mode. With one scale and an intercept, as benchmarked, that
// is the posterior of family="skew_t" with a shifted intercept.
#include nu_prior.stan
data {
  int n;
  int p;
  int slope_count;
  int skew_count;
  matrix[n, p] Q;
  matrix[n, slope_count] W;
  vector[n] y;
  real nu_min;
}
transformed data {
  real spread = inv_sqrt(n);
}
parameters {
  vector[p] theta;
  vector[slope_count] slopes;
  vector<lower=-1, upper=1>[skew_count] skew;
  real<multiplier=spread> log_sigma;
  real<offset=1, multiplier=3 * spread> log_gap;
}
model {
  real nu = nu_min + exp(log_gap);
  vector[n] residuals = y - Q * theta;
  if (slope_count > 0) residuals .*= exp(W * -slopes);  // The Jacobian is 1, as W is centered.
  if (skew_count > 0) {
    real denominator = 1 - square(skew[1]);
    residuals = residuals / denominator - abs(residuals) * (skew[1] / denominator);
  }
  target += independence_jeffreys(nu) + log_gap;
  residuals ~ student_t(nu, 0, exp(log_sigma));
}
