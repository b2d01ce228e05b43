# Additive models by mgcv: Rscript tests/reference/smooths.R
source("tests/reference/support.R")
suppressMessages(library(mgcv))

additive <- function(data, formula, method = "REML", family = "nb2", knots = NULL, weights = NULL,
                     start = NULL) {
  d <- load_data(data)
  if (data == "Seatbelts") d <- transform(d, t = seq_len(nrow(d)), month = rep(1:12, 16))
  d$w <- if (is.null(weights)) 1 else d[[weights]]
  fit <- gam(
    as.formula(formula), if (family == "nb2") nb() else poisson(), d, weights = w, method = method,
    knots = knots, in.out = start,
    control = gam.control(epsilon = 1e-10, newton = list(conv.tol = 1e-9))
  )
  table <- summary(fit)
  rows <- unique(round(seq(1, nobs(fit), length.out = 25)))
  link <- predict(fit, se.fit = TRUE)
  terms <- predict(fit, type = "terms", se.fit = TRUE)
  smooths <- rownames(table$s.table)
  list(
    data = data, formula = formula, method = tolower(method), family = family, knots = knots,
    weights = weights, names = I(rownames(table$p.table)), params = I(unname(table$p.table[, 1])),
    bse = I(unname(table$p.table[, 2])), theta = if (family == "nb2") fit$family$getTheta(TRUE),
    smooths = I(smooths), edf = I(table$edf), statistic = I(unname(table$s.table[, 3])),
    pvalue = I(unname(table$s.table[, 4])), total_edf = sum(fit$edf), llf = c(logLik(fit)),
    aic = AIC(fit), deviance = deviance(fit), criterion = unname(fit$gcv.ubre), rows = rows - 1,
    link = signif(c(unname(link$fit))[rows], 8), link_se = signif(c(unname(link$se.fit))[rows], 6),
    term = signif(unname(terms$fit[rows, smooths[1]]), 8),
    term_se = signif(unname(terms$se.fit[rows, smooths[1]]), 6),
    k_index = I(unname(k.check(fit, n.rep = 1)[, "k-index"]))
  )
}

year <- list(month = c(0.5, 12.5))
cases <- list(
  additive("Seatbelts", "DriversKilled ~ law + s(t, k=20) + s(month, bs='cc')", knots = year),
  additive("Seatbelts", "VanKilled ~ law + s(t) + s(month, bs='cc', k=6)", family = "poisson"),
  additive("Seatbelts", "front ~ law + te(t, month, bs=c('cr', 'cc'), k=c(8, 6))", knots = year),
  additive("Seatbelts", "rear ~ s(t, bs='ps', k=15) + s(PetrolPrice) + offset(log(kms))"),
  additive("Seatbelts", "drivers ~ s(t, bs='cr') + s(month, bs='cc')", "ML", knots = year),
  additive("airquality", "Ozone ~ s(Wind) + s(Temp) + s(Solar.R)"),
  additive("airquality", "Ozone ~ s(Wind) + s(Temp, bs='ps')", "ML"),
  additive("airquality", "Ozone ~ te(Wind, Temp)"),
  additive("airquality", "Ozone ~ s(Wind, Temp, k=20)"),
  additive("airquality", "Ozone ~ s(Temp, by=Wind) + s(Solar.R, bs='cr', k=5)"),
  additive("quakes", "stations ~ s(mag) + s(depth) + s(long, lat)"),
  additive("quakes", "stations ~ te(mag, depth, bs='tp', k=4)"),
  additive("fishing", "totabund ~ period + s(meandepth, by=period) + offset(log(sweptarea))"),
  additive("Ornstein", "interlocks ~ nation + s(log(assets))"),
  additive("Ornstein", "interlocks ~ s(assets, bs='cr')"),
  additive("bioChemists", "art ~ fem + s(ment) + s(phd)"),
  additive("NMES1988", "visits ~ health + s(age) + s(school) + s(chronic, k=5) + s(income)"),
  additive("NMES1988", "hospital ~ s(income, k=12)"),
  # From its own start gam stops at a line, which is the lower of two peaks.
  additive("grouseticks", "TICKS ~ factor(YEAR) + s(HEIGHT)", start = list(sp = 0.005, scale = 1)),
  additive("Owls", "SiblingNegotiation ~ FoodTreatment + s(ArrivalTime) + s(Nest, bs='re')"),
  additive("Owls", "SiblingNegotiation ~ s(ArrivalTime, bs='ps')", weights = "BroodSize"),
  additive("Salamanders", "count ~ spp + mined + s(DOY) + s(Wtemp) + s(site, bs='re')")
)
store(setNames(cases, vapply(cases, function(case) case$formula, "")), "smooths")
