# Sandwich and quasi-Poisson errors beside smooths: Rscript tests/reference/smooth_errors.R
source("tests/reference/support.R")
suppressMessages(library(mgcv))

d <- transform(load_data("Seatbelts"), t = 1:192, month = rep(1:12, 16))
formula <- "DriversKilled ~ law + s(t, k=12) + s(month, bs='cc')"
rows <- seq(1, 192, 13)
errors <- function(fit, V) {
  X <- model.matrix(fit)[rows, ]
  list(bse = unname(sqrt(diag(V))[1:2]), link_se = unname(sqrt(rowSums(X %*% V * X))))
}

# The penalty joins the meat, between two copies of the Bayesian covariance.
fit <- gam(as.formula(formula), poisson(), d, method = "REML")
X <- model.matrix(fit)
penalty <- solve(fit$Vp) - crossprod(X * sqrt(fitted(fit)))
scores <- X * residuals(fit, "response")
sandwich <- function(kernel) errors(fit, fit$Vp %*% (t(scores) %*% kernel %*% scores + penalty) %*% fit$Vp)
year <- (d$t - 1) %/% 12

quasi <- gam(as.formula(formula), quasipoisson(), d, method = "REML")
store(list(
  formula = formula, rows = rows - 1, HC0 = sandwich(diag(192)),
  HAC = sandwich(pmax(1 - abs(outer(d$t, d$t, "-")) / 5, 0)),
  cluster = sandwich(outer(year, year, "==") * 16 / 15),
  quasi = c(errors(quasi, quasi$Vp), list(
    scale = quasi$scale, edf = summary(quasi)$edf, link = unname(predict(quasi))[rows]
  ))
), "smooth_errors")
