# R's usual analysis of the designs in levels.py, which runs this script.
#
#     Rscript levels.R ANALYSIS SETS.csv LEVEL SLOPE
#
# It prints 1 for each data set in which a true null is rejected, 0 for any other, and NaN where the
# analysis fails.
suppressMessages({
  library(MASS)
  library(sandwich)
})
options(warn = -1)
given <- commandArgs(trailingOnly = TRUE)
level <- as.numeric(given[3])
z <- qnorm(1 - level / 2)

z_test <- function(fit, covariance) abs(coef(fit)[["x"]]) > z * sqrt(covariance["x", "x"])
t_test <- function(fit) coef(summary(fit))["x", 4] <= level

analyses <- list(
  clustered = function(d) {
    fit <- glm.nb(y ~ x + z, d)
    z_test(fit, vcovCL(fit, d$g))
  },
  two_way = function(d) {
    fit <- glm.nb(y ~ x + z, d)
    z_test(fit, vcovCL(fit, d[c("g", "t")]))
  },
  dropped = function(d) drop1(glm.nb(y ~ x + z, d), "x", test = "Chisq")["x", "Pr(>Chi)"] <= level,
  panel = function(d) {
    fit <- fixest::fenegbin(y ~ x + z | g + t, d, cluster = ~g, notes = FALSE)
    fixest::pvalue(fit)[["x"]] <= level
  },
  slope = function(d) {
    limits <- confint(fixest::fenegbin(y ~ x + z | g, d, notes = FALSE), "x", 1 - level)
    slope <- as.numeric(given[4])
    slope < limits[[1]] || slope > limits[[2]]
  },
  means = function(d) {
    fit <- glm.nb(y ~ x + z + factor(g), d)
    x <- model.matrix(fit)
    errors <- sqrt(abs(rowSums(x %*% vcovCL(fit, d$g) * x)))
    mean(abs(predict(fit) - log(d$mu)) > z * errors)
  },
  weighted = function(d) t_test(glm.nb(y ~ x + z, d, weights = w)),
  overdispersed = function(d) {
    gain <- logLik(glm.nb(y ~ x + z, d, weights = w)) - logLik(glm(y ~ x + z, poisson, d, w))
    pchisq(2 * gain, 1, lower.tail = FALSE) / 2 <= level
  },
  survey = function(d) {
    design <- survey::svydesign(~g, strata = ~h, weights = ~w, data = d)
    t_test(survey::svyglm(y ~ x + z, design, family = quasipoisson))
  },
  quasi = function(d) t_test(glm(y ~ x + z, quasipoisson, d))
)

sets <- read.csv(given[2])
for (d in split(sets, sets$set)) {
  outcome <- tryCatch(as.numeric(analyses[[given[1]]](d)), error = function(problem) NaN)
  cat(if (is.na(outcome)) NaN else outcome, "\n")
}
