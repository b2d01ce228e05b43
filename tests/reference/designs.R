# Rscript tests/reference/designs.R writes designs.json: CR2 from clubSandwich, survey errors from
# survey, HAC from sandwich, and quasi-Poisson fits from glm.
suppressMessages({ library(MASS); library(sandwich); library(survey); library(clubSandwich) })
source("tests/reference/support.R")
options(warn = -1)
control <- glm.control(epsilon = 1e-14, maxit = 200)
errors <- function(v) unname(sqrt(diag(as.matrix(v))))
family_of <- function(theta) if (is.null(theta)) quasipoisson() else negative.binomial(theta)

# CR2 on the working least squares problem, whose rows are scaled to have one variance.
cr2 <- function(data, formula, cluster, joint, theta = NULL) {
  d <- load_data(data)
  fit <- glm(as.formula(formula), family_of(theta), d, control = control)
  root <- sqrt(fit$weights)
  x <- model.matrix(fit) * root
  working <- lm(z ~ 0 + ., data.frame(z = (fit$linear.predictors + fit$residuals) * root, x))
  v <- vcovCR(working, d[[cluster]], "CR2")
  test <- Wald_test(working, constrain_zero(joint), v, test = "HTZ")
  list(data = data, formula = formula, cluster = cluster, theta = theta, joint = joint - 1,
       se = errors(v), df = coef_test(working, v)$df_Satt,
       f = test$Fstat, df_denom = test$df_denom, pvalue = test$p_val)
}

medpar <- transform(load_data("medpar"), w = 1 + (seq_along(los) * 7) %% 11 + 3 * died,
                    stratum = as.integer(factor(provnum)) %% 5)
svy <- function(ids, strata = NULL, domain = "los > 0", theta = NULL) {
  design <- svydesign(ids, strata = strata, weights = ~w, data = medpar, nest = TRUE)
  design <- design[eval(str2lang(domain), medpar), ]
  fit <- svyglm(los ~ hmo + white + age80, design, family = family_of(theta), control = control)
  list(params = unname(coef(fit)), se = errors(vcov(fit)), df = degf(design))
}

belts <- load_data("Seatbelts")
series <- glm(VanKilled ~ law + PetrolPrice + log(kms), poisson, belts, control = control)
overdispersed <- glm.nb(DriversKilled ~ law + PetrolPrice, belts, control = control)
panel <- glm(y ~ trt + lbase + V4, poisson, load_data("epil"), control = control)
hac <- function(fit, ...) errors(NeweyWest(fit, prewhite = FALSE, ...))

quasi <- function(data, formula, add) {
  d <- load_data(data)
  fit <- do.call(glm, list(as.formula(formula), quasipoisson, d, control = control))
  s <- summary(fit)
  list(data = data, formula = formula, add = add, scale = s$dispersion,
       se = unname(s$coefficients[, 2]), pvalues = unname(s$coefficients[, 4]),
       anova = I(anova(fit, test = "F")[-1, "Pr(>F)"]),
       drop1 = I(drop1(fit, test = "F")[-1, "Pr(>F)"]),
       nested = anova(fit, update(fit, add), test = "F")[2, "Pr(>F)"],
       profile = unname(suppressMessages(confint(fit))[2, ]),
       prediction_se = unname(predict(fit, se.fit = TRUE, type = "response")$se.fit[1:3]),
       rstandard = unname(rstandard(fit)[1:3]), rstudent = unname(rstudent(fit)[1:3]),
       cooks = unname(cooks.distance(fit)[1:3]), dfbetas = unname(dfbetas(fit)[1:3, 2]))
}

store(list(
  cr2_medpar = cr2("medpar", "los ~ type2 + type3 + hmo + white", "provnum", 2:3, theta = 2),
  cr2_four = cr2("quine", "Days ~ Eth + Sex + Lrn", "Age", 2:3, theta = 1.3),
  cr2_poisson = cr2("epil", "y ~ trt + lbase + factor(period)", "subject", 4:6),
  cr2_dummies = cr2("fishing", "totabund ~ meandepth + sweptarea + factor(year)", "year", 2:3, 2),
  survey_strata = svy(~provnum, ~stratum, theta = 2),
  survey_nested = svy(~provnum, ~type),
  survey_clusters = svy(~provnum),
  survey_rows = svy(~1, ~stratum),
  survey_domain = svy(~provnum, ~stratum, "type2 == 1 & stratum > 0"),
  survey_row_domain = svy(~1, ~stratum, "type2 == 1"),
  survey_cluster_domain = svy(~provnum, NULL, "type2 == 1"),
  hac = list(five = hac(series, lag = 5), chosen = hac(series), nb = hac(overdispersed, lag = 12),
             acf = acf(residuals(series, "pearson"), plot = FALSE)$acf[-1],
             panel = errors(vcovPL(panel, cluster = ~ subject + period, lag = 1, adjust = FALSE))),
  quasi_over = quasi("quine", "Days ~ Eth + Sex + Age", "~ . + Lrn"),
  quasi_under = quasi("quakes", "round(mag * 2) ~ depth + stations", "~ . + lat")
), "designs")
