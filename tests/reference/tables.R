# Rscript tests/reference/tables.R writes tables.json: average predictions, effects, contrasts,
# nested means, the delta method and Rubin's rules, from marginaleffects, emmeans, car and mice.
suppressMessages({ library(MASS); library(emmeans); library(marginaleffects); library(glmmTMB) })
source("tests/reference/support.R")
emm_options(msg.interaction = FALSE, msg.nesting = FALSE)
options(marginaleffects_numDeriv = list(method = "Richardson"), marginaleffects_safe = FALSE)

tight <- glm.control(epsilon = 1e-12, maxit = 200)

# Every table is stored under broom's names, with the limits and p-values that it has.
tidied <- function(table) {
  table <- as.data.frame(table)
  pick <- function(...) {
    name <- intersect(c(...), names(table))
    if (length(name)) I(unname(table[[name[1]]]))
  }
  Filter(Negate(is.null), list(
    estimate = pick("estimate", "Estimate", "ratio", "odds.ratio", "response", "rate", "emmean"),
    std_error = pick("std.error", "SE"),
    p_value = pick("p.value"),
    conf_low = pick("conf.low", "asymp.LCL", "lower.CL", "2.5 %"),
    conf_high = pick("conf.high", "asymp.UCL", "upper.CL", "97.5 %")
  ))
}
means <- function(grid, ...) tidied(summary(grid, infer = c(TRUE, FALSE), type = "response", ...))
tests <- function(grid, type = "response", ...) tidied(summary(grid, infer = TRUE, type = type, ...))
untested <- function(table) { table <- tidied(table); table$p_value <- NULL; table }

quine <- load_data("quine")
school <- glm.nb(Days ~ Eth * Age + Sex, quine, control = tight)
by_age <- emmeans(school, "Age")

epil <- load_data("epil")[c("y", "trt", "age", "base", "period")]
trial <- glm.nb(y ~ trt * age + I(age^2) + offset(log(base)), epil, control = tight)

chemists <- load_data("bioChemists")
papers <- glm.nb(art ~ fem * ment + I(ment^2) + kid5, chemists, control = tight)
inflated <- glmmTMB(art ~ fem + mar + ment, chemists, nbinom2, ziformula = ~ fem + ment,
                    control = glmmTMBControl(optCtrl = list(rel.tol = 1e-14)))

# Species nest in three kinds of unequal sizes, under their own names and under reused numbers.
newts <- load_data("Salamanders")
position <- as.integer(newts$spp)
newts$kind <- factor(c("a", "a", "b", "b", "b", "c", "c")[position])
newts$number <- factor(c("i", "ii", "i", "ii", "iii", "i", "ii")[position])
nested <- glm.nb(count ~ mined + kind / spp, newts, control = tight)
renumbered <- glm.nb(count ~ mined + kind / number, newts, control = tight)

# Five completions of every seventh `ment`, by a rule that the tests repeat.
completed <- lapply(1:5, function(m) {
  gaps <- seq(1, nrow(chemists), by = 7)
  chemists$ment[gaps] <- (gaps * m) %% 23
  glm.nb(art ~ fem + ment + kid5, chemists, control = tight)
})
pooled <- mice::pool(mice::as.mira(completed))
log_theta <- mice::pool.scalar(sapply(completed, \(m) log(m$theta)),
                               sapply(completed, \(m) (m$SE.theta / m$theta)^2), nrow(chemists), 4)

store(list(
  margins = untested(avg_predictions(school, variables = "Age", type = "response")),
  margins_by = untested(avg_predictions(school, variables = "Age", by = c("Sex", "Age"), type = "response")),
  margins_observed = untested(avg_predictions(school, by = "Eth", type = "response")),
  margins_at = untested(avg_predictions(trial, variables = list(trt = levels(epil$trt), age = 30),
                                        by = "trt", type = "response")),
  margins_weighted = untested(avg_predictions(trial, variables = list(trt = levels(epil$trt), base = 10),
                                              by = "trt", wts = "period", type = "response")),
  average = untested(avg_predictions(trial, newdata = epil[1:50, ], type = "response")),
  margins_difference = tidied(avg_comparisons(school, variables = "Age")),
  margins_ratio = tidied(avg_comparisons(school, variables = "Age", comparison = "lnratioavg", transform = exp)),
  effects_by = tidied(avg_slopes(papers, variables = "ment", by = "fem")),
  effects_all = tidied(slopes(papers, variables = "ment")[1:20, ]),
  effects_median = tidied(slopes(papers, variables = "ment", newdata = datagrid(fem = "Men", ment = 6, kid5 = 0))),
  control = tests(contrast(by_age, "trt.vs.ctrl")),
  control_by = tests(contrast(emmeans(school, "Age", by = "Eth"), "trt.vs.ctrl", ref = 3)),
  control_difference = tests(contrast(regrid(by_age), "trt.vs.ctrl", adjust = "holm")),
  consecutive = tests(contrast(by_age, "consec", adjust = "sidak")),
  consecutive_mvt = { set.seed(1); tests(contrast(by_age, "consec")) },
  poly = tests(contrast(by_age, "poly"), "link"),
  custom = tests(contrast(by_age, list(late = c(-1, -1, 1, 1) / 2))),
  interaction = tests(contrast(emmeans(school, c("Age", "Eth")), interaction = "trt.vs.ctrl", adjust = "none")),
  tukey_t = tests(pairs(by_age), df = 7),
  dunnett_t = tests(contrast(by_age, "trt.vs.ctrl"), df = 7),
  at_exposure = means(emmeans(trial, "trt", at = list(base = 8))),
  count_part = means(emmeans(inflated, "fem", component = "cond")),
  zero_part = means(emmeans(inflated, "fem", component = "zi")),
  odds_ratio = tests(pairs(emmeans(inflated, "fem", component = "zi"))),
  nested_kind = means(emmeans(nested, "kind")),
  nested_species = means(emmeans(nested, "spp")),
  nested_other = means(emmeans(nested, "mined")),
  nested_pairs = tests(pairs(emmeans(nested, "kind"))),
  renumbered_kind = means(emmeans(renumbered, "kind")),
  peak = tidied(car::deltaMethod(papers, "-b2 / (2 * b3)", parameterNames = paste0("b", 0:5))),
  pooled = c(tidied(summary(pooled, conf.int = TRUE)), pooled$pooled[c("df", "fmi")],
             theta = exp(log_theta$qbar), theta_se = exp(log_theta$qbar) * sqrt(log_theta$t)),
  aicc = performance::performance_aicc(school)
), "tables")
