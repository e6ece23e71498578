"""The words from which synthetic posts are drawn, commonest first."""

_SUBJECTS = {
    "climate": """climate emissions carbon warming solar energy drought flood wildfire glacier renewable turbine coal
        methane heatwave forest ocean pollution grid battery ice storm species reef treaty record policy report""",
    "football": """match goal league striker keeper penalty transfer coach season derby stadium referee midfield cup
        injury fans tackle corner lineup kickoff trophy squad winger pitch relegation record score energy""",
    "music": """album song concert guitar tour band lyrics vinyl chorus festival drummer playlist single melody stage
        studio piano encore bass singer remix tickets jazz ballad record score fans season""",
    "food": """recipe dinner bread oven garlic pasta soup bakery cheese spice lunch kitchen roast butter noodles sauce
        coffee dough salad dessert market lemon grill pepper ice cup season taste""",
    "technology": """software code laptop server update bug compiler database phone chip network release browser
        robot sensor cloud startup keyboard screen password app kernel cache download battery grid report patch""",
    "health": """doctor hospital sleep vaccine clinic nurse exercise therapy patient diet virus surgery symptoms trial
        heart recovery medicine fever immune pharmacy stress blood ward dose injury pollution report policy""",
}
SUBJECTS = {name: words.split() for name, words in _SUBJECTS.items()}

_FILLER = """the a and to of in is for this that with on today new just really think people good time week big look
    great never again morning tonight everyone still love news thanks wow finally maybe story long best"""
FILLER = _FILLER.split()
