# Mixed models by glmmTMB, and their R2 and ICC by performance: Rscript tests/reference/mixed.R
source("tests/reference/support.R")
suppressMessages(library(glmmTMB))

families <- list(
  nb2 = nbinom2, nb1 = nbinom1, poisson = poisson, truncated = truncated_nbinom2,
  hurdle = truncated_nbinom2, zeroinfl = nbinom2, zip = poisson
)
control <- glmmTMBControl(optCtrl = list(iter.max = 1000, eval.max = 1000))

fit_model <- function(d, formula, family = "nb2", zero = "0", dispersion = "1", weights = NULL,
                      reml = FALSE) {
  do.call("glmmTMB", c(list(
    formula = as.formula(formula), data = d, family = families[[family]](), ziformula = as.formula(paste("~", zero)),
    dispformula = as.formula(paste("~", dispersion)), REML = reml, control = control
  ), if (!is.null(weights)) list(weights = as.name(weights))))
}

# An absorbed factor is fitted as dummies, which come last.
model <- function(data, formula, ..., absorb = NULL, shares = FALSE) {
  given <- list(...)
  d <- load_data(data)
  if (identical(given$family, "truncated")) d <- d[d[[all.vars(as.formula(formula))[1]]] > 0, ]
  fit <- fit_model(d, paste(c(formula, absorb), collapse = " + "), ...)
  stopifnot(fit$sdr$pdHess)
  tables <- coef(summary(fit))[c("cond", "zi", "disp")]
  table <- do.call(rbind, tables)
  if (!is.null(absorb)) table <- table[!grepl(paste0("Intercept|^", absorb), rownames(table)), ]
  terms <- unlist(VarCorr(fit)[c("cond", "zi", "disp")], recursive = FALSE)
  rows <- d[c(1, 30, 90), ]
  predicted <- function(...) lapply(predict(fit, rows, type = "response", se.fit = TRUE, ...), unname)
  found <- c(given, list(
    data = data, formula = formula, absorb = absorb, llf = c(logLik(fit)), aic = AIC(fit),
    params = I(unname(table[, 1])), bse = I(unname(table[, 2])), sigma = sigma(fit),
    sd = I(unname(unlist(lapply(terms, attr, "stddev")))),
    corr = I(unname(unlist(lapply(terms, function(v) cov2cor(v)[lower.tri(v)])))),
    fitted = predicted(), typical = predicted(re.form = NA),
    r2 = if (shares) unname(unlist(performance::r2_nakagawa(fit))[2:1]),
    icc = if (shares) unname(unlist(performance::icc(fit)[c("ICC_adjusted", "ICC_unadjusted")]))
  ))
  found[lengths(found) > 0]
}

ticks <- "TICKS ~ factor(YEAR) + I(HEIGHT / 100) + (1 | LOCATION/BROOD)"
fruits <- "total.fruits ~ factor(nutrient) * amd + rack + status"
owls <- "SiblingNegotiation ~ FoodTreatment * SexParent + offset(log(BroodSize))"
crossed <- "count ~ mined + (1 | site) + (1 | spp)"
seizures <- "y ~ lbase * trt + lage + period"

models <- list(
  nested = model("grouseticks", ticks, shares = TRUE),
  nested_poisson = model("grouseticks", ticks, family = "poisson", shares = TRUE),
  nested_nb1 = model("grouseticks", ticks, family = "nb1"),
  nested_reml = model("grouseticks", ticks, reml = TRUE),
  nested_and_crossed = model("grouseticks", "TICKS ~ I(HEIGHT / 100) + (1 | LOCATION/BROOD) + (1 | YEAR)"),
  three_levels = model("Arabidopsis", paste(fruits, "+ (1 | reg/popu/gen)"), family = "poisson"),
  two_levels = model("Arabidopsis", paste(fruits, "+ (1 | reg/popu)"), shares = TRUE),
  crossed = model("Salamanders", crossed, shares = TRUE),
  crossed_nb1 = model("Salamanders", crossed, family = "nb1"),
  crossed_reml = model("Salamanders", crossed, reml = TRUE),
  crossed_weights = model("Salamanders", crossed, weights = "sample"),
  interaction = model("Salamanders", paste(crossed, "+ (1 | site:spp)")),
  slope = model("medpar", "los ~ hmo + died + (1 + died | provnum)", shares = TRUE),
  slope_poisson = model("epil", paste(seizures, "+ (1 + period | subject)"), family = "poisson", shares = TRUE),
  slope_reml = model("medpar", "los ~ hmo + died + (1 + died | provnum)", reml = TRUE),
  independent = model("medpar", "los ~ hmo + died + (1 + died || provnum)"),
  two_terms = model("epil", paste(seizures, "+ (1 | subject) + (0 + period | subject)"), family = "poisson"),
  factor_slope = model("Owls", paste(owls, "+ (1 + FoodTreatment | Nest)"), shares = TRUE),
  factor_levels = model("Salamanders", "count ~ mined + (1 | site) + (0 + mined | spp)"),
  three_effects = model("Owls", paste(owls, "+ (1 + FoodTreatment + SexParent | Nest)"), family = "poisson"),
  dispersion = model("Salamanders", crossed, dispersion = "DOY"),
  dispersion_term = model("Owls", paste(owls, "+ (1 | Nest)"), dispersion = "FoodTreatment + (1 | Nest)"),
  zeroinfl = model("Salamanders", crossed, family = "zeroinfl", zero = "mined"),
  zeroinfl_term = model("Owls", paste(owls, "+ (1 | Nest)"), family = "zeroinfl", zero = "FoodTreatment + (1 | Nest)"),
  zip_term = model("Owls", paste(owls, "+ (1 | Nest)"), family = "zip", zero = "1 + (1 | Nest)"),
  hurdle = model("Salamanders", crossed, family = "hurdle", zero = "mined + (1 | site) + (1 | spp)"),
  truncated = model("medpar", "los ~ hmo + died + (1 | provnum) + (1 | type)", family = "truncated"),
  absorbed = model("Salamanders", "count ~ mined + Wtemp + (1 | site)", absorb = "spp")
)

salamanders <- load_data("Salamanders")
full <- fit_model(salamanders, "count ~ mined + Wtemp + (1 | site) + (1 | spp)")
sloped <- fit_model(load_data("medpar"), "los ~ hmo + died + (1 + died | provnum)")
profile <- function(fit, index) {
  at <- which(names(fit$obj$par) == "theta")[index]
  unname(exp(TMB::tmbroot(fit$obj, at, sd.range = 4)))
}
ratio <- function(formula) 2 * c(logLik(full) - logLik(fit_model(salamanders, formula)))

store(c(models, list(workflow = list(
  drop1 = c(ratio("count ~ Wtemp + (1 | site) + (1 | spp)"), ratio(crossed)),
  without_spp = ratio("count ~ mined + Wtemp + (1 | site)"),
  modes = ranef(full)$cond$spp[[1]], profile_spp = profile(full, 2),
  profile_slopes = list(profile(sloped, 1), profile(sloped, 2)),
  wald_slopes = unname(confint(sloped, "theta_")[1:2, 1:2])
))), "mixed")
