functions {
  real independence_jeffreys(real nu) {
    if (nu > 1000) return 0.5 * log(6) - 2 * log(nu) - 2.5 / nu;  // The bracket cancels here.
    return 0.5 * (log(nu / (nu + 3))
                  + log(trigamma(nu / 2) - trigamma((nu + 1) / 2)
                        - 2 * (nu + 3) / (nu * square(nu + 1))));
  }
}
