# Times one peer of latent.py: Rscript latent.R <case> <csv> <warm fits>
# Prints the first time, the median warm one, the log-likelihood, the coefficients and their errors.
arguments <- commandArgs(trailingOnly = TRUE)
case <- arguments[1]
d <- read.csv(arguments[2])
suppressMessages(library(if (case == "insteval") "lme4" else "glmmTMB", character.only = TRUE))
for (name in intersect(names(d), c("group", "herd", "s", "d", "dept"))) d[[name]] <- factor(d[[name]])
X <- as.matrix(d[startsWith(names(d), "x")])

run <- function() {
  fit <- switch(case,
    poisson = glmmTMB(y ~ 0 + X + (1 | group), d, family = poisson),
    cbpp = glmmTMB(cbind(y, size - y) ~ 0 + X + (1 | herd), d, family = binomial),
    insteval = lmer(y ~ 0 + X + (1 | s) + (1 | d) + (1 | dept), d, REML = FALSE)
  )
  table <- coef(summary(fit))
  if (is.list(table)) table <- table$cond
  c(logLik(fit), table[, 1], table[, 2])
}

first <- system.time(result <- run(), gcFirst = FALSE)[["elapsed"]]
warm <- replicate(as.integer(arguments[3]), system.time(run(), gcFirst = FALSE)[["elapsed"]])
cat(sprintf("%.15g", c(first, median(warm), result)), "\n")
