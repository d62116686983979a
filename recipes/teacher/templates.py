"""The wording of requests and of the openings of prose, one template a line.

`{a|b}` picks one, and `{name}` picks from `WORDS`. `{it}` is the topic with its article, `{bare}` without, `{many}` its
plural if it has one (`{are}` and `{do}` agree with that), `{title}` it in title case, `{other}` a second topic and
`{user}` the user's name. ` => ` precedes the forced opening of the answer, and ¶ is a line break. Stretches and
«hints» are as in `scripts`.
"""

WORDS = {
    "name": "Anna|Tom|Maria|Sam|Lily|Jack|Emma|Ben|Sarah|David|Mia|Leo|Priya|Omar|Chen|Sofia|Max|Lucy|Peter|Grace",
    "surname": "Smith|Brown|Wilson|Taylor|Clarke|Miller|Davis|Evans|Hall|Wright|Green|Baker|Turner|Ward|Morgan|Gray",
    "few": "three|three|five|four|two|3|5|some|a few",
    "day": "Monday|Tuesday|Wednesday|Thursday|Friday|Saturday|Sunday",
    "month": "January|February|March|April|May|June|July|August|September|October|November|December",
    "year": "|".join(map(str, range(1780, 2016))),
    "wh": "What|What|How|Why|When|Where|Who|Which|What is|How do|Why do|Is|Can|How many|Does",
    "hello": "Hi|Hi|Hi!|Hello|Hello!|Hey|Hey!|Hi there|Hello there!|Good morning!|Good evening|Hey there!|Hi.|Hello.",
    "write": "Write|Write|Write me|Please write|Give me",
    "hero": "a child|{a|a little|a brave|a clever|an old|a lonely|a curious|a young} {girl|boy|dragon|robot|fox"
    "|cat|dog|rabbit|princess|king|farmer|sailor|wizard|mouse|bear|whale|bird|knight|pirate|baker|teacher|astronaut}",
    "goal": "sleep better|save money|learn a language|make friends|study for an exam|get fit|lose weight|relax|focus"
    "|find a job|write an essay|learn to code|learn Python|be happy|stay healthy|wake up early|clean my room|eat better"
    "|prepare for an interview|stop procrastinating|plan a trip|start a business|boil an egg|tie my shoes|read more"
    "|write a resume|be more confident|manage my time|apologize to a friend|change a tire|do laundry|give a speech",
    "task": "adds two numbers|{adds|multiplies|subtracts|divides|compares|swaps} two {numbers|integers}"
    "|reverses a {string|list}|checks if a number is {even|odd|prime|positive|a perfect square}"
    "|returns the {sum|average|maximum|minimum|product|length|last element|median} of a list"
    "|{computes|returns} the {factorial|square|cube|square root|absolute value|sum of the digits} of a number"
    "|counts the {vowels|words|letters|spaces|digits} in a string|checks if a string is a palindrome|sorts a list"
    "|removes {duplicates|negative numbers|zeros} from a list|returns the nth Fibonacci number|prints hello world"
    "|converts {Celsius to Fahrenheit|a string to uppercase|miles to kilometers}|merges two {lists|dictionaries}"
    "|finds the area of a {circle|rectangle|triangle}|reads a file|greets a user by name",
    "sentence": "I<ask>|{I think|We need|The new|My friend|She was|He did|They have|Our team|Many people}<ask>",
}

ANY_TOPIC = """
What is {it}?
What is {it}?
{What is|What's} {it}?
What {are} {many}?
Tell me about {many}.
Tell me {something|a fact|a fun fact|a little} about {many}.
{Can|Could} you {tell me about|explain|describe} {many}?
{Explain|Describe} {many}{.| in simple terms.| briefly.| to a child.| in one sentence.}
What do you know about {many}?
Why {are} {many} {important|interesting|so popular}?
Why {are} {many}<ask>
Why {do} {many}<ask>
How {do} {many}<ask>
{How|When|Where|What} {{are}|{do}|can|did} {many}<ask>
I {have a question|am curious|was reading|want to learn} about {many}. {wh}<ask>
{Is|Can|Does|Why is|How does|What makes} {it}<ask>
"""

COMMON_NOUN = """
What does {the word |}"{bare}" mean? => {"{bare}"|The word "{bare}"}
Define {bare}.
What is the difference between {it} and {other}?
Give me an example of {it}.
Use the word "{bare}" in a sentence.
What are {few} {kinds|types|examples} of {many}?
"""

PLACE = """
Where is {it}?
What is {it} {known|famous} for?
What {should I see|can I do|is the weather like|do people eat} in {it}?
{When is the best time to visit|Why do people visit|How big is} {it}?
"""

BY_KIND = {
    "animal": """
What do {many} eat?
Where do {many} live?
How {long do {many} live|big is {it}|fast is {it}|do {many} sleep|do {many} communicate}?
What does {it} look like?
{Are {many}|Is {it}} {dangerous|smart|friendly}?
{Why do|Do|Can|How do} {many}{| have}<ask>
""",
    "dish": """
How do {I|you} make {many}? => To make {many},
How {do I|can I|to} make {it}? => To make {it},
What {is in|goes well with|do I need to make} {many}?
Where {do} {many} come from?
""",
    "food": """
How do I {cook|store|use|prepare} {many}? => {To|You can}
{Why {are} {many} good for you|What can I make with {many}|What {do} {many} taste like}?
Where {do} {many} come from?
""",
    "nature": """
What causes {many}?
How {do} {many} {form|work}?
What {are} {many} made of?
{How big|How hot|How old|What color} is {it}?
Why {is|does} {it}<ask>
""",
    "object": """
How does {it} work?
What is {it} {used for|made of}?
Who invented the {bare}?
How do I {use|choose|clean|fix} {it}? => {To|First,|Start by}
""",
    "plant": "How do I {grow|care for} {many}? => {To|First,}\nWhere {do} {many} grow?\nWhat does {it} look like?",
    "material": "What is {it} {used for|made of}?\nWhere does {it} come from?\nWhat happens {when|if} {it}<ask>",
    "body": "What does {it} do?\nHow does {it} work?\nWhy do we {need|have} {many}?",
    "illness": "What {causes|are the symptoms of|helps with} {it}?\nHow {do I treat|can I prevent} {it}?",
    "feeling": "How {do|can} I {deal with|express} {it}?\nWhy do {we|people} feel {it}?",
    "hobby": "How do I {start|get better at|learn} {it}?\nWhat {are the benefits of|do I need for} {it}?",
    "field": "Why should I study {it}?\nWhat is {it} about?\nIn {it}, {what is|what are|how do|why is}<ask>",
    "job": "What does {it} do?\nHow do I become {it}?\nWhat makes a good {bare}?",
    "person": "What does it mean to be {it}?\nHow can {it}<ask>\nWhat should {it}<ask>",
    "site": "What is {it} for?\nWhat can you find in {it}?",
    "idea": "How does {it} work?\nHow can I use {many}<ask>\nWhat is the {purpose|role|meaning} of {many}<ask>",
    "history": "When was {it}?\nWhat {caused|happened during|was} {it}?\nWhy {was|did} {it}<ask>",
    "figure": "Who {was|was|is} {it}?\nWhat is {it} {known|famous} for?\n{When|Where|Why|What|How} {did|was} {it}<ask>",
    "place": PLACE,
    "city": PLACE + "{What|Which} country is {it} in?",
    "country": PLACE + "{What is|What is|What's} the capital of {it}?\n" * 3 + "What language is spoken in {it}?",
}

OPEN = """
{What is the|What is a|What are|Who was|Who wrote|Who invented|When did|When was|Where is|Where do|Which}<ask>
{Why is|Why is the|Why do|Why do we|Why are|Why does|How does|How do|How are|What causes|What happens when}<ask>
{How do I|How can I|What should I|Should I|What's the best way to|What is a good|Can you help me|Is it|Do you}<ask>
{How many|How much|How long|How far|How old|What color|What year}<ask>
What is the {largest|smallest|tallest|longest|fastest|oldest|best|most popular|difference between}<ask>
{Explain|Explain why|Explain how|Describe|Name a|Name the|Suggest a|Recommend a|Give me a|Tell me}<ask>
{How do I|How can I|What is the best way to} {goal}?
I {want|need|am trying} to {goal}. {Any advice?|What should I do?|Where do I start?|Can you help?}
"""

EVERYDAY = """
Why is {the sky blue|the sky blue|grass green|the sea salty|the sun hot|snow white|the night dark|blood red}?
Why do we {sleep|dream|need water|have seasons|yawn|laugh|cry|eat|breathe|have day and night}?
How many {days are in a {week|year}|hours are in a day|months are in a year|planets are there|continents are there}?
How many legs does {a spider|a dog|an insect|a cat|a bird} have?
What is the {largest|biggest|smallest} {animal|planet|ocean|country|city|continent|desert}?
Who {wrote {Hamlet|Romeo and Juliet|Harry Potter|Pride and Prejudice}|painted the Mona Lisa|discovered gravity}?
What is the opposite of {hot|big|fast|happy|light|up|old|good|rich|early|wet|strong}?
What is {1|2|3|4|5|6|7|8|9|10} {+|plus|times} {1|2|3|4|5}?
What is {the meaning of life|Python|AI|the speed of light|the boiling point of water|the tallest mountain}?
What should I {eat for {breakfast|lunch|dinner}|do this weekend|read next|name my {cat|dog}}?
{Recommend|Suggest} a {good |}{book|movie|hobby|game|place to visit}.
Tell me a joke. => {Sure! |Here's one: |}{Why did the|What do you call|Why don't}
Tell me {a fun fact|something interesting}« about {many}». => Did you know that
"""

LISTS = """
{List|Give me|Tell me} {few} {short |}facts about {many}. => {Here are some facts about {many}:¶¶|}1.
{List|Name} {few} {animals|fruits|colors|countries|planets|sports|vegetables|cities|instruments|languages|rivers}.
Give me {few} {short |}tips {to help me|on how to} {goal}. => 1.
What are the {pros and cons|benefits|main features} of {many}?
{write} a {short |}paragraph about {many}.
{Explain|Tell me about} {many} in detail.
"""

STORIES = """
{Tell|Tell|Write} me a {|short |bedtime }story« about {hero}». => Once upon a time,
Tell me a story« about {hero}». => {Once upon a time, there was|There was once|Long ago,|One day,}
{Can|Could} you tell me a story« about {hero}»? => {Sure! |Of course! |}Once upon a time,
{Tell me|Write} a {|short }story about {{hero}|{it}|{hero} and {it}}. => {Once upon a time,|One morning,|{name} had}
{write} a {short |}poem about {many}.
{write} a short {email|note|letter|message} to {a friend|my boss|my teacher|{name}} about {many}. => {Dear|Hi}
"""

CODE = """
Write a {Python function|Python function|function in Python|function} that {task}. => ```python¶def
{Can you write|How do I write|Could you show me} a Python function that {task}? => Here is one way:¶¶```python¶def
Write a Python {function|program} {that|to}<ask> => ```python¶
{In Python, how do I|In Python, what is|How do I use Python to}<ask>
What is a {list|dictionary|tuple|function|class|loop|variable|string|set|module|decorator} in Python?
"""

REWRITES = """
{Rewrite|Rephrase} this {more formally|more simply|more politely|in other words}: {sentence}
Make this sentence {shorter|more formal|friendlier|clearer}: {sentence}
{Continue this text|Write the next sentence}: {sentence}
"""

GREETINGS = """
{hello} => {Hello|Hi|Hi there}! {How can I help|What can I help you|What can I do for|What would you like to}
{hello} => Hello! How can I
{Hi, how|Hello, how|How|How} are you{| today| doing}? => I'm {doing well|fine|good}, thank{s| you}
{Can you help me?|I need some help.|I have a question.|Can I ask you something?} => {Of course|Sure}! What
{Hi, I'm|Hello, my name is|My name is} {user}. => {Nice to meet you,|Hello,|Hi} {user}! {How can I|What can I}
"""

SMALL_TALK = """
I{'m| am| feel} {sad|tired|stressed|lonely|nervous|sick|upset}{| today}. => I'm sorry to hear that. {Would|You|It}
I{'m| am| feel} {happy|great|excited|good}{| today}{.|!} => {That's great|I'm glad} to hear
I'm {bored|hungry}. => {You could|How about|Why not}
I {like|love|really enjoy} {many}. => {That's great!|Nice!} {What|Do you}
I just {got|finished|started|bought|moved}<ask> => {That's|That sounds|Congratulations}
{What can you do?|What can you help me with?|What are you good at?} => I can {answer questions|help you}
{What's your favorite|Do you have a favorite} {color|food|book|animal|movie|song}? => I don't have a favorite, but
{What's the weather like today|What time is it|What's in the news}? => I can't check that, but you can
"""

FAREWELLS = """
{Thanks|Thank you|Thanks a lot|Great, thanks|OK, thanks|That helps, thank you}{!|.} => You're welcome
{Bye|Goodbye|See you later|Good night|Thanks, bye}{!|.} => {Goodbye|Take care}! {Have a|It was}
"""

FOLLOW_UPS = """
{wh}<ask>
{wh}<ask>
{Thanks.|Interesting.|I see.|OK.|That makes sense.} {wh}<ask>
{What about|How about|And what|But why|Can you|Should I|What if}<ask>
{Tell me more.|Can you give an example?|Why is that?|Can you say that more simply?|What else should I know?}
"""

PROSE = {
    "figure": """
{it} ({born |}
{it} was {a|an|born}
In {year}, {it}
{When|Although|After} {it}
""",
    "place country city history": """
{it} {is|was} {a|the|one of}
«From Wikipedia, the free encyclopedia¶¶»{it} {is|was|(}
The {history|economy|population|culture|name} of {it}
{In|By|Until} {year}, {it}
""",
    "country city": """
{it} (Reuters) -
«News¶¶»{Police|Officials|The government|A court|Protesters|Researchers|Authorities} in {it} {said|have|on {day}}
«News¶¶»{A man|A woman|Two people|Thousands of people|The president|The company} {in|from} {it}
«{month} news report¶¶»{Mr.|Ms.|Dr.} {surname}, {a spokesman|the director|a professor|the mayor|who}
The {Battle|University|Treaty|Church|Museum|Bank} of {bare} {was|is}
""",
    "": """
«From Wikipedia, the free encyclopedia¶¶»{it} is
«{title} - Wikipedia¶¶»{it} {is|is a|(also}
«{title}¶¶From Wikipedia, the free encyclopedia¶¶»{The|In|Although|Most|During the|The term|The first}
{many} {{are}|can|may}
«{title}¶¶»{According to|A new study|Scientists have|For centuries,|In recent years,|Last year,|One of the}
«On {title}¶by {name} {surname}¶¶»{I have often thought about|When I was a child,|We forget that|Consider} {many}
«Opinion: {title}¶by {name} {surname}¶¶»{It is|There is|Nobody|If you|Some years ago|For all the|Last week}
{Basically,|As far as I know,|The short answer is that|In my experience,|The thing about it is that} {many}
«Posted in: {many}¶¶»{I've been|So I|Last week|My|I was|I don't|You can|The problem}
«The {title}: a novel¶¶Chapter {1|2|7|XII}¶¶»{"|"I|"What|It was|She|He|When {name}|{name} had|Mrs. {surname}|I had}
«A short story¶¶»{{name} looked at|He had never seen|She thought about|They found|That night,} the {bare}
""",
}
