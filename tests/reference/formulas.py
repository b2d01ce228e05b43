"""Regenerate formulas.csv and formulas.json: R's model.matrix for listed and random formulas.

    python tests/reference/formulas.py [--random 150] [--into DIRECTORY] [--rscript Rscript]

To check many more than are stored, write them elsewhere and point the test there:

    python tests/reference/formulas.py --random 3000 --into /tmp/formulas
    NEGBIN_FORMULAS=/tmp/formulas pytest tests/formula/test_against_r.py
"""

import argparse
import csv
import random
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
N_ROWS = 120

RIGHT_SIDES = """
1 ; 0 + x ; x - 1 ; -1 + x ; x + -1 ; x - 1 + 1 ; x + (z - 1) ; x + (0 + z) ; x - (z - 1) ; x - 0
I(k^2) ; I(k**3) ; I(-k^2) ; I(2^-k) ; I(x/z) ; I(x*2+1e5) ; I(x+0.50) ; I(k+2L) ; I(1e-4*x) ; x^2
I((x>0)+(z>0)) ; I(bo+b2) ; I(bo & k>2) ; I(k & j) ; I(m>0) ; I(h=="p") ; I(h!='p') ; I(!bo)
I(x>0 & z>0) ; I(k==1 | j==2) ; I(m>0 | bo) ; I(m>0 & bo) ; I(!m>0) ; xor(bo, b2) ; is.na(m)
I(k%%2) ; I(j*k%%3) ; I(-k%/%2) ; I(k %in% c(1,3)) ; I(k %in% 2:3) ; I(h %in% c("p","q"))
I(!a %in% c("p")) ; I(2*k %in% 1:2) ; I(k=="2") ; I(o>"lo") ; I(a==h) ; z + (x>0) ; (a=="p")
z + x>0 ; !bo ; x + !bo ; (x>0):a ; (x>0)*(z<=0) ; log(t, u) ; log(t, base=2) ; log (t)
log1p(t) + sqrt(t) ; log2(t) + log10(t) + exp(x) + abs(x)
floor(x) + ceiling(z) + round(w, 1) + sign(x) ; sin(2*pi*x) ; lgamma(t) + plogis(x) + atan(z)
pmin(x, z) + pmax(m, 0) ; pmax(m, 0, na.rm=TRUE) ; log(Solar.R) ; Solar.R + class + lambda
log(lambda) + factor(class) ; `a b` ; log(`a b`):a ; `x` ; I(I^2) + log(log) ; scale(m)
scale(x, scale=FALSE) ; scale(x, center=FALSE) ; scale(x, 1, 2) ; scale(x):a ; scale(log(t))
0 + bo ; 0 + I(x>0) ; bo:x ; bo:a ; bo*b2 ; x %in% w ; x*z %in% w ; a + b %in% a ; (x+z) %in% (a+b)
x:z + x:a ; a:b ; a:b + a:g ; (a+b)/g ; a/b/g ; a/(b+x) ; b + a:b ; a*b*g ; (a+b+g)^2
(a+b+x)^3 - a:b ; 0 + a + b ; 0 + a:b ; 0 + a*b ; 0 + x + a:x ; 0 + x:a + b ; a:x ; a + a:b ; x + y
x + y:x ; x + m - m ; words ; digits ; unused ; o ; o*a ; 0 + o ; o:x ; h ; h + m ; factor(k)
as.factor(j) ; factor(k/2) ; factor(bo) ; factor(k*1e5) ; factor(k, levels=c(3,1,2))
factor(a, labels=c("A","B","C")) ; factor(o) ; factor(k, levels=1:4, labels=c("u","u","v","w"))
factor(k, ordered=TRUE) ; factor(o, ordered=FALSE) ; ordered(k) ; ordered(k+j)
ordered(a, levels=c("r","p","q")) ; relevel(factor(a), ref="q") ; relevel(factor(k), 3)
relevel(factor(k), ref="3") ; interaction(a, b) ; interaction(b, k, sep="_") ; interaction(h, bo)
cut(x, 3) ; cut(t, c(0,1,2,Inf)) ; cut(x, c(-Inf,0,Inf), right=FALSE)
cut(k, 1:4, include.lowest=TRUE) ; cut(k, 1:3) ; cut(k, 0:4, right=F, include.lowest=T)
cut(x, c(-9,0,9), labels=c("neg","pos")) ; cut(x, 4, labels=FALSE) ; cut(x, 3, ordered_result=TRUE)
cut(Solar.R, seq(0, 4000, by=1000)) ; cut(x, quantile(x), include.lowest=TRUE) ; cut(x+1000, 3)
ifelse(x>0, 1, 0) ; ifelse(m>0, x, -z) ; ifelse(x>0 & !bo, "hi", "lo") ; ifelse(x>0, TRUE, FALSE)
ifelse(k>1, x, NA) ; factor(ifelse(m>0, 1, 2)) ; as.numeric(bo) ; as.numeric(o) ; as.numeric(digits)
as.integer(x) ; as.character(k) ; as.numeric(factor(a)) ; I(x - mean(x)) ; I((x - median(x))/sd(x))
I(m/max(m, na.rm=TRUE)) ; day ; as.numeric(day) ; I(day > "2020-01-03") ; factor(day) ; poly(x, 1)
poly(x, 3) ; poly(x, degree=2, raw=TRUE) ; poly(x, 2, raw=T):a ; poly(x, z, degree=2)
poly(x, z, w, degree=2, raw=TRUE) ; poly(x, 2):poly(z, 2) ; poly(x, 2) + m ; ns(x) ; ns(x, 3)
ns(m, df=4) ; splines::ns(x, df=2) ; ns(x, knots=c(-0.5,0.5)) ; ns(x, 3, Boundary.knots=c(-1,1))
ns(tied, 4) ; 0 + ns(x, 4, intercept=TRUE) ; bs(x) ; bs(x, df=5) ; bs(m, 4, degree=2)
bs(x, knots=0, degree=1) ; bs(x, df=5, Boundary.knots=c(-1,1)) ; bs(tied, 6)
0 + bs(x, df=5, intercept=TRUE) ; a*ns(x, 2) ; C(factor(a), contr.sum) ; C(factor(k), helmert)
C(factor(k), contr.poly) ; C(o, treatment) ; C(factor(a), contr.treatment(3, base=2))
C(factor(a), base=3) ; C(factor(a), sum)*b ; C(o, contr.SAS) ; offset(x)
z + offset(log(t)) + offset(x) ; offset(x) + offset(x) ; z + z:offset(t)
a*offset(m) ; many ; 0 + many ; many:x ; x + many:x ; b + many:b ; b*many - many ; many:poly(x, 2)
o:many - 1 ; x + many + z + a
(x - x)/z + w ; (x - x)*z + w ; z*(x - x) ; z/(x - x) ; z %in% (x - x)
"""
DOTTED = [
    "y ~ .",
    "y ~ . - x",
    "y ~ .^2",
    "y ~ a:x + .",
    "y ~ b*.",
    "log(x + 9) ~ .",
    "y ~ . + offset(z)",
    "y ~ 0 + . - a + I(x^2)",
]
VARIABLES = [
    *"aabbgxxzkmho",
    *["bo", "factor(j)", "I(x^2)", "log(t)", "poly(z, 2)", "I(w > 0)", "ns(w, 2)", "scale(m)"],
]


def random_terms(draw, depth):
    if depth == 0 or draw.random() < 0.2:
        return draw.choice(VARIABLES)
    operator = draw.choice([" + "] * 5 + [":", ":", " * ", " * ", "/", " %in% ", " - ", "^"])
    left, right = random_terms(draw, depth - 1), random_terms(draw, depth - 1)
    if operator == "^":
        return f"({left} + {right})^2"
    return ("({}{}{})" if draw.random() < 0.5 else "{}{}{}").format(left, operator, right)


def random_formula(draw):
    form = draw.choice(["{}"] * 5 + ["0 + {}", "{} - 1", "{} + offset(log(u))"])
    return "y ~ " + form.format(random_terms(draw, draw.choice([2, 2, 3])))


def random_row(draw, number):
    def normal():
        return round(draw.gauss(0, 1), 3)

    def sometimes(value):
        return "" if draw.random() < 0.08 else value

    return {
        "y": draw.randrange(9),
        **{name: normal() for name in "xzw"},
        **{name: round(draw.uniform(0.2, 3), 2) for name in ["t", "u", "lambda", "a b", "log"]},
        **{name: draw.randint(1, 4) for name in ["k", "j", "class", "I"]},
        **{name: draw.choice(["TRUE", "FALSE"]) for name in ["bo", "b2"]},
        "a": draw.choice("pqr"),
        "b": draw.choice("uv"),
        "g": draw.choice("ABC"),
        "m": sometimes(normal()),
        "h": sometimes(draw.choice("pqr")),
        "o": draw.choice(["lo", "mid", "hi"]),
        "unused": draw.choice("cb"),
        "words": draw.choice(["apple", "Banana", "Date", "_x", "a b", "a-b", "ab", "9", "éa", "f"]),
        "digits": draw.choice(["1", "2", "10"]),
        "many": f"s{number % 34}",
        "tied": max(normal(), -0.3),
        "Solar.R": draw.randint(1, 3999),
        "day": f"2020-01-0{draw.randint(1, 5)}",
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--random", type=int, default=150)
    parser.add_argument("--into", type=Path, default=HERE)
    parser.add_argument("--rscript", default="Rscript")
    options = parser.parse_args()
    options.into.mkdir(exist_ok=True)
    draw = random.Random(0)
    rows = [random_row(draw, number) for number in range(N_ROWS)]
    with (options.into / "formulas.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    listed = [f"y ~ {side.strip()}" for side in RIGHT_SIDES.strip().replace("\n", ";").split(";")]
    formulas = [*listed, *DOTTED, *(random_formula(draw) for _ in range(options.random))]
    command = [options.rscript, HERE / "formulas.R", options.into]
    subprocess.run(command, input="\n".join(dict.fromkeys(formulas)), text=True, check=True)


if __name__ == "__main__":
    main()
