# Fit the problems of mixed.py with glmmTMB: Rscript mixed.R PROBLEMS ANSWERS
suppressMessages({library(glmmTMB); library(jsonlite)})
paths <- commandArgs(trailingOnly = TRUE)

by_glmmtmb <- function(p) {
  family <- c(poisson = "poisson", nb1 = "nbinom1", nb2 = "nbinom2")[[p$family]]
  if (p$kind %in% c("truncated", "hurdle")) family <- paste0("truncated_", family)
  fit <- glmmTMB(as.formula(p$formula), as.data.frame(p$data), get(family)(),
                 as.formula(paste("~", p$zero)), as.formula(p$dispersion), REML = p$method == "reml")
  list(llf = -as.numeric(fit$fit$objective), converged = fit$fit$convergence == 0,
       se = sqrt(diag(vcov(fit)$cond))[["x"]])
}

answers <- file(paths[2], "w")
for (line in readLines(paths[1])) {
  failure <- list(llf = NA, converged = FALSE, se = NA)
  answer <- tryCatch(suppressWarnings(by_glmmtmb(fromJSON(line))), error = function(e) failure)
  writeLines(toJSON(answer, digits = NA, na = "null", auto_unbox = TRUE), answers)
  flush(answers)
}
close(answers)
