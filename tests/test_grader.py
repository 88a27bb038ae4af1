import itertools
import random
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import pytest

from spmd_rl.reward.answers import final_answer, last_box, visible_text
from spmd_rl.reward.choices import stated_choice
from spmd_rl.reward.grader import compute_score, score_as_verl
from spmd_rl.thoughts import opens_thought
from tests.support.fuzz import SCALE
from tests.support.jobs import read_jsonl, shared_data

CASES = read_jsonl(Path(__file__).parent / "data" / "grading.jsonl")
WRAPPERS = (
    "#### {}",
    "So it is \\boxed{{{}}}.",
    "**Answer:** {}",
    "<answer>\nFrom 3 parts:\n{}\n</answer>",
    "答案是{}。",
)
SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
MARKUP = r"""
0 7 12 1,250 3,5 .5 1e999 - + / ^ _ = * ** $ $$ % ( ) [ ] { } , . : ; " \ ² ½ √ π ° μ Ω ≈ € 万 ٤ 答案是
\boxed{ \boxed \text{ \frac{ \sqrt \times \[ \] \( \) #### Answer: A: <answer> </answer> </think>
A B) (c) x m km apples per or and not option million squared
"""
FRAGMENTS = [*MARKUP.split(), " ", " ", " ", "\n", "\n\n", "\0", "\ud800"]


def score(response, truth, **extra_info):
    return compute_score("any", response, truth, extra_info)["score"]


@pytest.mark.parametrize("kind", sorted({case["kind"] for case in CASES}))
def test_cases(kind):
    cases = [case for case in CASES if case["kind"] == kind]
    assert [case for case in cases if score(case["response"], case["ground_truth"]) != case["score"]] == []


def decimal_spellings(value):
    exponent = value.adjusted()
    mantissa = value.scaleb(-exponent)
    return [
        f"{value:f}",
        f"{value:,f}",
        f"{value:e}",
        f"{value:E}",
        f"{value:f}".translate({ord("0") + digit: 0xFF10 + digit for digit in range(10)}),
        f"{mantissa} \\times 10^{{{exponent}}}",
        f"{mantissa * 10:f}\\cdot10^{{{exponent - 1}}}",
        f"{mantissa} \N{MULTIPLICATION SIGN} 10{str(exponent).translate(SUPERSCRIPTS)}".replace("-", "\N{MINUS SIGN}"),
        f"{mantissa} x 10^{exponent}",
        str(Fraction(value)),
    ]


def fraction_spellings(value):
    top, bottom = value.as_integer_ratio()
    whole, rest = divmod(top, bottom)
    return [
        f"{top}/{bottom}",
        f"{2 * top}\N{FRACTION SLASH}{2 * bottom}",
        f"\\dfrac{{{top}}}{{{bottom}}}",
        f"{whole} {rest}/{bottom}",
        f"{whole}\\frac{{{rest}}}{{{bottom}}}",
        repr(top / bottom),
    ]


def check_spellings(rng, truths, right, wrong):
    for spellings, expected in ((right, 1), (wrong, 0)):
        for spelling in spellings:
            response = rng.choice(WRAPPERS).format(spelling)
            truth = rng.choice(truths)
            assert score(response, truth) == expected, (response, truth)


def test_any_spelling_of_a_number_is_right_and_of_a_changed_one_wrong():
    rng = random.Random(0)
    for _ in range(40):
        value = Decimal(rng.choice((1, -1)) * rng.randrange(1, 10_000)).scaleb(rng.randrange(-35, 25))
        changed = value * Decimal(rng.choice(("2", "10", "0.1", "-1", "1.001", "0.99999")))
        check_spellings(rng, decimal_spellings(value), decimal_spellings(value), decimal_spellings(changed))


def test_any_spelling_of_a_fraction_is_right_and_of_a_changed_one_wrong():
    rng = random.Random(0)
    for _ in range(20):
        bottom = rng.randrange(2, 40)
        value = rng.randrange(1, 50) + Fraction(rng.randrange(1, bottom), bottom)
        changed = value + Fraction(1, rng.choice((1, 41, 1000)))
        check_spellings(rng, fraction_spellings(value), fraction_spellings(value), fraction_spellings(changed))


def test_any_spelling_of_a_unit_is_right_and_of_another_wrong():
    rng = random.Random(0)
    units = [
        ("m", "meters", "metres", "\\text{ m}", "米"),
        ("km", "kilometers", "\\,\\mathrm{km}", "公里"),
        ("m/s", "meters per second", "\\mathrm{m\\,s^{-1}}", "m·s⁻¹"),
        ("m²", "square meters", "\\text{m}^2"),
        ("h", "hours", "hrs", "\\text{ hours}"),
        ("°C", "degrees Celsius", "^\\circ\\text{C}"),
    ]
    for pair in itertools.permutations(units, 2):
        number = rng.randrange(2, 900) / 4
        right, wrong = ([f"{number} {name}" for name in names] for names in pair)
        check_spellings(rng, right, right, wrong)


@pytest.mark.parametrize(
    ("prompt", "response", "answer"),
    [
        ("<|im_start|>assistant\n<think>\n", "It might be \\boxed{12}, but", None),
        ("<|im_start|>assistant\n<think>\n", "It might be 7.</think>It is 12.", "12"),
        ("<|im_start|>assistant\n<think>\n\n</think>\n\n", "It is 12.", "12"),
        ("Reason between <think> tags.\nAssistant:", "It is 12.", "12"),
    ],
)
def test_a_thought_that_the_template_opened_must_end(prompt, response, answer):
    assert final_answer(response, opens_thought(prompt)) == answer
    assert score(response, "12", starts_in_thought=opens_thought(prompt)) == (answer is not None)


def test_equal_answers_are_one_vote():
    responses = (
        "#### $1,250.00",
        "It is 1250 apples.",
        "\\boxed{1.25 \\times 10^3}",
        "答案是1250元。",
        "Answer: 1250 m",
    )
    assert {final_answer(response) for response in responses} == {"1250"}


@pytest.mark.parametrize(
    ("response", "truth", "expected"),
    [
        ("\\boxed{5\\text{ km}}", "5\\text{ m}", 1),
        ("\\boxed{25\\%}", "0.25", 0),
        ("<think>\\boxed{12}", "12", 1),
        ("\\boxed{4 \\times 10^{-9}}", "2 \\times 10^{-9}", 0),
    ],
)
def test_verls_rules_stay_verls(response, truth, expected):
    assert score_as_verl("lighteval/MATH", response, truth, {})["score"] == expected


def random_text(rng, most):
    return "".join(rng.choices(FRAGMENTS, k=rng.randrange(most)))


def test_any_response_gives_an_answer_or_none():
    rng = random.Random(0)
    texts = [random_text(rng, 30) for _ in range(2000 * SCALE)]
    texts += ["\\boxed .", "\\boxed ...$"]
    texts += [f"Answer: {fragment * 300}" for fragment in (*FRAGMENTS, "111 ", "1 or ", "\\boxed{1}")]
    for text in texts:
        for answer in (final_answer(text), last_box(text), stated_choice(visible_text(text))):
            assert answer is None or answer.strip(), text


def test_any_response_and_ground_truth_give_a_score():
    rng = random.Random(0)
    for _ in range(150 * SCALE):
        response = rng.choice(WRAPPERS).format(f"2{random_text(rng, 5)}")
        assert score(response, rng.choice(("2", "2 m", "")) + random_text(rng, 4)) in (0, 1)


@pytest.mark.parametrize(
    ("response", "truth"),
    [
        ("#### 1,250", 1250),
        ("#### $1250.00", "1250"),
        ("\\boxed{1250}", 1250.0),
        ("\\boxed{1{,}250}", "It is 1000 + 250.\n#### 1,250"),
        ("**Answer:** 1250 dollars", "1250"),
        ("So she pays 1250.", "1250"),
        ("#### 1250\nThat took 3 steps, and I hope it helps.", "1250"),
        ("The answer is \\boxed{1250}. Check: 1250 / 5 = 250.", "1250"),
        ("\\boxed{1250}\nLet us verify the answer: 5 * 250 = 1250 and 250 > 0", "1250"),
        ("<think>#### 3</think> It is 1250", "1250"),
        ("#### 1. First step:\nAdd 2.\n\\boxed{1250}", "1250"),
        ("#### 25", "025"),
        ("Answer: Apollo 11", "Apollo 11"),
        ("Answer: 4 times 5 = 20", "20"),
        ("Answer: 18 dollars for 3 days (6 * 3 = 18)", "18"),
        ("The answer is $2.5 million.", "2500000"),
        ("Answer: 2 pi", "2\\pi"),
        ("B", "B"),
        ("The answer is 12 apples because 20 - 12 = 8.", "12"),
        ("#### 120 minutes = 2 hours", "120"),
        ("The answer is 18 dollars, 2 more than yesterday.", "18"),
        ("The answer is 90 minutes, or about 1.5 hours.", "90"),
        ("Yes.", "yes"),
        ("#### 1250", "1\u00a0250"),
        ("#### 1250", "1.25E+03"),
        ("#### 12", "\uff11\uff12"),
        ("#### 3.5", "3.50"),
        ("\\boxed{0.5}", "\\frac{1}{2}"),
        ("\\boxed{(x+1)^2}", "x^2 + 2x + 1"),
        ("Answer: paris", "Paris"),
        ("#### 2", ["1", "2"]),
        ("#### 2", "['1' '2']"),  # as numpy prints a list
        ("#### it's", "[\"it's\", 'b, \\'c']"),
        ("#### 12.35", 12.350000381469727),  # from a float32 column
        (r"\boxed{P(X=2) \approx 0.25}", "0.25"),
        (r"\boxed{\Delta H \approx -18\ \text{kJ/mol}}", "-18"),
        (r"\boxed{18 \text{ (approximately)}}", "18"),
        (r"\boxed{-r_1^2+R_1^2}", "R_1^2-r_1^2"),
        (r"\boxed{\frac{mMG}{r^2}}", r"\frac{GMm}{r^2}"),
        ("#### 1. Eggs left\n16-3-4=9\n#### 2. Money\n9*2=18\nSo she makes $18.", "18"),
        ("#### Eggs\n16-3-4=9\n#### Money\nSo she makes $18.", "18"),
        ("\\boxed{18}\n\n#### 5. Verification\nIt holds.", "18"),
        ("#### Paris\nIt has 2 million people.", "Paris"),
        (r"\boxed{x=2 \quad x=3}", "2, 3"),
        (r"\boxed{04:30 \text{ PM}}", r"4:30 \text{ p.m.}"),
        (r"\boxed{120^\circ, 30^\circ, 30^\circ}", "30°, 30°, 120°"),
        ("Answer: **B**\n\nOne might choose A, but it's wrong.", "B"),
        ('{"answer": "18", "explanation": "9 eggs at 2 each"}', "18"),
        (r"\boxed{\textbf{(B) } 12}", "12"),
        (r"\boxed{\text{Final Answer: } 18}", "18"),
        (r"\boxed{\boldsymbol{18}}", "18"),
        (r"\boxed{\color{red}{18}}", "18"),
        (r"\boxed{\color{red} \frac{1}{2}}", "0.5"),
        (r"\boxed{**18**}", "18"),
        ('{"answer": 1e-05}', "0.00001"),
        ('{"answer": 3/4}', "0.75"),
        ('{"answer": "Paris", "n": 2}', '{"answer": "Paris", "n": 2}'),
        (r"\boxed{\sin(x)+c}", r"\sin x+C"),
        (r"\boxed{\frac{2 M m g h}{m+M}}", r"\frac{2Mmgh}{M+m}"),
        (r"\boxed{r+\sqrt{R}}", r"\sqrt R+r"),
        (r"\boxed{\pi r^2 \approx 3.14 r^2}", r"\pi r^2"),
        (r"\boxed{x = 2 \cdot 3 \\ x = 6}", "6"),
        ("#### Reasoning\n9 eggs\n#### Result: 18\nThat is 9 eggs at 2 each", "18"),
        ("#### a", "[('a'), ('b')]"),
        (r"\boxed{\text{approximately } 18}", "18"),
        (r"\boxed{\text{B. } 12}", "12"),
        ("### ✅ Final Answer\n\n**18 dollars** for 9 eggs", "18"),
        ("<|begin_of_box|>18<|end_of_box|>. This takes 2 steps.", "18"),
        ("**Answer:** No, because 7 is prime.", "No"),
        (r"\boxed{6:8:10}", "3:4:5"),
        (r"\boxed{a:b:c = 2:2\sqrt{3}:4}", r"1:\sqrt{3}:2"),
        (r"\boxed{4:6}", "2:3"),
        (r"\boxed{5:00}", r"05\!:\!00"),
        (r"\boxed{4:30 pm}", "4:30"),
        (r"\boxed{3}", "E_1 = 3"),
        (r"\boxed{2}", "I=2"),
        (r"\boxed{\frac{\sqrt{3}}{2}}", r"e=\frac{\sqrt3}{2}"),
        (r"\boxed{3}", r"v_{\max}=3"),
        (r"\boxed{7}", "f(2)=7"),
        (r"\boxed{2x}", r"\frac{dy}{dx}=2x"),
        (r"\boxed{mhg}", "W=mgh"),
        (r"\boxed{\{2, 1\}}", r"\{1,2\}"),
        (r"\boxed{1, 2}", "(1,2)"),
        (r"\boxed{1, 2}", "x=1, y=2"),
        (r"\boxed{(1, 2)}", "x=1, y=2"),
        (r"\boxed{y=2, x=1}", "x=1, y=2"),
        (r"\boxed{2, 1}", "x_1=1, x_2=2"),
        (r"\boxed{2, 1, 2}", "1, 2, 2"),
        (r"\boxed{2 \text{ and } 1}", "1 and 2"),
        (r"\boxed{2024-3-5}", "2024-03-05"),
        (r"\boxed{\mathrm{H_2O}}", "H2O"),
        (r"\boxed{2x}", "y'=2x"),
        (r"\boxed{y+y'}", "y'+y"),
        (r"\boxed{3:00 PM}", "3 PM"),
        (r"\boxed{3 PM}", "3:00 PM"),
        (r"\boxed{\frac{2023}{2024}}", "1-1/2024"),
        (r"\boxed{1.25}", "1/0.8"),
        (r"\boxed{v'=\frac{v_0}{2}}", r"v=\frac{v_0}{2}"),
        (r"\boxed{3 m/s, 2 s}", "v=3 m/s, t=2 s"),
        (r"\boxed{(1,2)}", "y=2, x=1"),
        (r"\boxed{1, -1, 1}", "a=1, b=-1, c=1"),
        (r"\boxed{(2,3)}", "$a=2$, $b=3$"),
        (r"\boxed{y=5, x=3}", "(3,5)"),
        (r"\boxed{3:2 \text{ or } 2:3}", r"2:3 \text{ or } 3:2"),
        (r"\boxed{(1:2:3)}", "1:2:3"),
        (r"\boxed{(IV)}", "IV"),
        (r"\boxed{Ca(OH)_2}", "Ca(OH)2"),
        (r"\boxed{\ce{H2O}}", "H2O"),
        (r"\boxed{a > 1}", r"(1,+\infty)"),
        (r"\boxed{-2\le x\le7}", "[-2,7]"),
        (r"\boxed{(-1,3)}", r"\{x|-1<x<3\}"),
        (r"\boxed{\{x\mid -1<x<3\}}", r"\{x|-1<x<3\}"),
        (r"\boxed{x=3 \text{ or } x=5}", "3,5"),
        (r"\boxed{3,5}", "3 or 5"),
        (r"\boxed{\varnothing}", r"\emptyset"),
        (r"\boxed{67^\circ 30'}", r"67^{\circ} 30^{\prime}"),
        (r"\boxed{90° anticlockwise}", "90° counterclockwise"),
        (r"\boxed{5\text{ N}}", "5 N to the right"),
        ("#### 5", "5 N to the right"),
        ("#### 5 N to the right", "5 N right"),
        ("#### 5 m to the east", "5 m east"),
        ("It moves 3 to the left.", "3 units"),
        (r"\boxed{3\text{ units to the left}}", "3 units left"),
        (r"\boxed{5 apples left}", "5"),
        ("#### 5", "5 apples in total"),
        ('{"answer": "Paris"}', '["Paris", "no answer"]'),
        ('Answer: ["a", "b"]', '["a", "b"]'),
        (r"\boxed{B,A,C}", "B, A, C"),
        ("The ratio is 9:3:3:1.", "9:3:3:1"),
        ("They meet at 4:30 pm.", "4:30"),
        (r"\boxed{o'brien}", "O'Brien"),
        (r"\boxed{t=8:05}", "8:05"),
        (r"\boxed{3 \text{ or } 1}", "1or3"),
        (r"\boxed{1250000}", "1 250 000"),
        (r"\boxed{\frac{7}{4}}", "1 3/4"),
    ],
)
def test_right(response, truth):
    assert score(response, truth) == 1


@pytest.mark.parametrize(
    ("response", "truth"),
    [
        ("#### 12500", "1250"),
        ("#### -1250", "1250"),
        ("#### 1250.01", "1250"),
        ("1250 is tempting, but\n#### 7", "1250"),
        ("#### 1249, 1250, 1251", "1250"),
        ("#### 1250 or 1251", "1250"),
        ("#### 1249 or 1250", "1250"),
        ("\\boxed{1249} \\boxed{1250}", "1250"),
        ("#### 1249\n#### 1250", "1250"),
        ("Answer: 17 apples, 18 apples, 19 apples", "17"),
        ("The answer is 18 or maybe it is 19", "18"),
        ("Answer: 2 million", "2"),
        ("Answer: 2 pi", "2"),
        ("Answer: on", "no"),
        ("\\boxed{nan}", float("nan")),
        ("1248 1249 1250", "1250"),
        ("Answer: listen", "silent"),
        ("I do not know.", "1250"),
        ("", ""),
        ("\\boxed{}", ""),
        ("Answer: None", None),
        ("#### 12", "['1' '2']"),
        ("#### 12.3", 12.350000381469727),
        (r"\boxed{3 \approx 5}", "5"),
        (r"\boxed{\frac{m}{M}}", r"\frac{M}{m}"),
        (r"\boxed{0}", r"\pi(R^2-r^2)"),
        (r"\boxed{\pi r^2}", r"\pi R^2"),
        ("#### 1. Eggs left\n16-3-4=9\n#### 2. Money\n9*2=18\nSo she makes $18.", "2"),
        (r"\boxed{x=1 \quad x=2 \quad x=3}", "3"),
        (r"\boxed{x_1=1 \\ x_2=3}", "3"),
        (r"\boxed{x=1 \lor x=3}", "3"),
        (r"\boxed{2:15 \text{ p.m.}}", r"4:30 \text{ p.m.}"),
        (r"\boxed{40_8}", "40_{9}"),
        (r"\boxed{30^\circ, 30^\circ, 120^\circ}", "30°, 120°, 120°"),
        (r"\boxed{\frac{3}{2}}", r"\frac{3}{2} kT"),
        (r"\boxed{2}", "2 mgh"),
        ("Answer: **B**\n\nOne might choose A, but it's wrong.", "A"),
        ('{"answer": "18", "explanation": "9 eggs at 2 each"}', "2"),
        ("Answer: No, or perhaps yes.", "No"),
        ("Yes, I can help with that. 91 = 7*13, so it is not prime.", "yes"),
        ("Answer: Yes, perhaps not.", "yes"),
        ('{"answer": 18 or 19}', "18"),
        ('{"answer": 3/4}', "3"),
        ('{"answer": "Paris", "n": 3}', '{"answer": "Paris", "n": 2}'),
        (r"\boxed{(3 or 4 or 6) \approx 5}", "5"),
        (r"\boxed{3:5:4}", "3:4:5"),
        (r"\boxed{1:2:3}", "2:3:4"),
        (r"\boxed{1:6}", "1:2:3"),
        (r"\boxed{0:0:0}", "1:2:3"),
        (r"\boxed{1:2:3}", r"\frac{1}{6}"),
        (r"\boxed{2:15}", "4:30"),
        (r"\boxed{1:5}", "1:05"),
        (r"\boxed{4:17 \text{ p.m.}}", r"8\!:\!34 \text{ p.m.}"),
        (r"\boxed{4:30 am}", "4:30 pm"),
        (r"\boxed{4}", "E_1=3"),
        (r"\boxed{E_2=3}", "E_1=3"),
        (r"\boxed{6}", "x(x+1)=6"),
        (r"\boxed{\{1,2\}}", "(1,2)"),
        (r"\boxed{\left(2,1\right)}", r"\{1,2\}"),
        (r"\boxed{\{1,2\}}", "1<x<2"),
        (r"\boxed{2, 1}", "x=1, y=2"),
        (r"\boxed{1, 1, 2}", "1, 2, 2"),
        (r"\boxed{1,1,2}", "1,2,2"),
        (r"\boxed{2024-05-03}", "2024-03-05"),
        (r"\boxed{2016}", "2024-03-05"),
        (r"\boxed{2/4/2024}", "1/2/2024"),
        (r"\boxed{11-13}", "10-12"),
        (r"\boxed{192.168.0.2}", "192.168.0.1"),
        (r"\boxed{3 2 1}", "1 2 3"),
        (r"\boxed{6}", "1 2 3"),
        (r"\boxed{2 remainder 7}", "7 remainder 2"),
        (r"\boxed{15^\circ 30'}", r"30^\circ 15'"),
        (r"\boxed{C3H4}", "C2H6"),
        (r"\boxed{HO2}", "H2O"),
        (r"\boxed{0}", "0x1F"),
        (r"\boxed{VI}", "IV"),
        (r"\boxed{f(x)}", "f'(x)"),
        (r"\boxed{y'=2x}", "y''=2x"),
        (r"\boxed{1}", "10:10 AM"),
        (r"\boxed{1:5}", "6:30 PM"),
        (r"\boxed{\log 23}", r"\log_2 3"),
        (r"\boxed{(3,2)}", "$a=2$, $b=3$"),
        (r"\boxed{3, 2}", r"a=2 \text{ and } b=3"),
        (r"\boxed{(2,1)}", r"\alpha=1, \beta=2"),
        (r"\boxed{y=3, x=5}", "(3,5)"),
        (r"\boxed{1<x<2}", "x=1, y=2"),
        (r"\boxed{90° counterclockwise}", "90° clockwise"),
        (r"\boxed{5 J released}", "5 J absorbed"),
        (r"\boxed{5\text{ N left}}", "5 N right"),
        ("#### 2 m/s^2 to the left", "2 m/s^2 to the right"),
        (r"\boxed{5\text{ N to the left}}", r"5\text{ N to the right}"),
        ("#### 5 m towards the west", "5 m east"),
        (r"\boxed{5\text{ at least}}", "5"),
        (r"\boxed{3 hours a week}", "3 hours a day"),
        (r"\boxed{3 units left}", "3 units to the right"),
        (r"\boxed{[5,6]}", "['5', '6']"),
        ('Answer: ["b", "a"]', '["a", "b"]'),
        (r"\boxed{5\text{ and above}}", "5"),
        (r"\boxed{2\text{ to the third power}}", "2"),
        (r"\boxed{Ca2(PO4)3}", "Ca3(PO4)2"),
        (r"\boxed{A, B, C}", "B, A, C"),
        (r"\boxed{x\le-1 \text{ and } x\ge3}", r"x \le -1 \text{ or } x \ge 3"),
        (r"\boxed{a \ge 1}", r"(1,+\infty)"),
        (r"\boxed{[-1,3]}", r"\{x|-1<x<3\}"),
        (r"\boxed{y'+y=0}", "y''+y=0"),
        ("The ratio is 3:4.", "4"),
        pytest.param("#### " + "*" * 19_000, "5", id="stars"),
    ],
)
def test_wrong(response, truth):
    assert score(response, truth) == 0


@pytest.mark.parametrize("wrapper", ["#### {}", "\\boxed{{{}}}", "Answer: ${}$", "\\boxed{{\\text{{{}}}}}"])
def test_an_answer_is_never_executed(tmp_path, wrapper):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    assert score(wrapper.format(code), "x + 1") == 0
    assert not (tmp_path / "ran").exists()


def test_agrees_with_every_gsm8k_label():
    rows = read_jsonl(shared_data("gsm8k_model_solutions.jsonl"))
    cases = [(entry, row["ground_truth"]) for row in rows for entry in row.values() if isinstance(entry, dict)]
    assert len(cases) == 5276
    assert [entry for entry, truth in cases if score(entry["solution"], truth) != entry["is_correct"]] == []


def test_accepts_the_math500_solutions_and_not_their_neighbours():
    rows = read_jsonl(shared_data("math500.jsonl"))
    assert len(rows) == 500
    assert [row["answer"] for row in rows if not score(row["solution"], row["answer"])] == []
    others = [(a["solution"], b["answer"]) for a, b in itertools.pairwise(rows) if a["answer"] != b["answer"]]
    assert [truth for solution, truth in others if score(solution, truth)] == ["x=5"]  # its neighbour's is 5
