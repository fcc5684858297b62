"""The papers that a methods paragraph may cite."""

from dataclasses import dataclass, field

_ICLR = "International Conference on Learning Representations"
_ICML = "International Conference on Machine Learning"
_CVPR = "IEEE Conference on Computer Vision and Pattern Recognition"
_ECCV = "European Conference on Computer Vision"


@dataclass(frozen=True)
class Paper:
    authors: str
    """As `First Last, First Last`, with a tilde within a last name of several words."""
    title: str
    year: int
    arxiv: str = ""
    conference: str = ""
    fields: dict[str, str] = field(default_factory=dict)
    """BibTeX's, for a paper that is not on arXiv."""

    @property
    def citation(self) -> str:
        last = [author.split()[-1].replace("~", " ") for author in self.authors.split(", ")]
        return f"{' and '.join(last) if len(last) < 3 else f'{last[0]} et al.'}, {self.year}"

    def reference(self, letter: str) -> str:
        where = self.conference or self.fields.get("journal") or self.fields.get("institution")
        link = self.arxiv and f"https://arxiv.org/abs/{self.arxiv}"
        return ". ".join(
            filter(None, [f"{self.authors.replace('~', ' ')} ({self.year}{letter})", self.title, where, link])
        )

    def bibtex(self, key: str) -> str:
        preprint = {"journal": f"arXiv preprint arXiv:{self.arxiv}"}
        where = self.fields or ({"booktitle": self.conference} if self.conference else preprint)
        kind = "inproceedings" if self.conference else "article" if "journal" in where else "techreport"
        names = [author.rpartition(" ") for author in self.authors.replace("è", r"{\`e}").split(", ")]
        authors = " and ".join(f"{last.replace('~', ' ')}, {first}" for first, _, last in names)
        fields = {"author": authors, "title": f"{{{self.title}}}", **where, "year": self.year}
        return f"@{kind}{{{key},\n" + "".join(f"  {name} = {{{value}}},\n" for name, value in fields.items()) + "}\n"


def _journal(name: str, volume: int, number: int, pages: str) -> dict[str, str]:
    return {"journal": name, "volume": str(volume), "number": str(number), "pages": pages}


# fmt: off
PAPERS = {
    "agresti1998approximate": Paper(
        "Alan Agresti, Brent A. Coull",
        "Approximate Is Better than ``Exact'' for Interval Estimation of Binomial Proportions", 1998,
        fields=_journal("The American Statistician", 52, 2, "119--126")),
    "andriushchenko2020square": Paper(
        "Maksym Andriushchenko, Francesco Croce, Nicolas Flammarion, Matthias Hein",
        "Square Attack: A Query-Efficient Black-Box Adversarial Attack via Random Search", 2020, "1912.00049", _ECCV),
    "athalye2018obfuscated": Paper(
        "Anish Athalye, Nicholas Carlini, David Wagner",
        "Obfuscated Gradients Give a False Sense of Security: Circumventing Defenses to Adversarial Examples",
        2018, "1802.00420", _ICML),
    "athalye2018synthesizing": Paper(
        "Anish Athalye, Logan Engstrom, Andrew Ilyas, Kevin Kwok",
        "Synthesizing Robust Adversarial Examples", 2018, "1707.07397", _ICML),
    "bonett2012adjusted": Paper(
        "Douglas G. Bonett, Robert M. Price",
        "Adjusted Wald Confidence Interval for a Difference of Binomial Proportions Based on Paired Data", 2012,
        fields=_journal("Journal of Educational and Behavioral Statistics", 37, 4, "479--488")),
    "carlini2017towards": Paper(
        "Nicholas Carlini, David Wagner",
        "Towards Evaluating the Robustness of Neural Networks", 2017, "1608.04644",
        "IEEE Symposium on Security and Privacy"),
    "carlini2019evaluating": Paper(
        "Nicholas Carlini, Anish Athalye, Nicolas Papernot, Wieland Brendel, Jonas Rauber, Dimitris Tsipras, "
        "Ian Goodfellow, Aleksander Madry, Alexey Kurakin",
        "On Evaluating Adversarial Robustness", 2019, "1902.06705"),
    "chen2018ead": Paper(
        "Pin-Yu Chen, Yash Sharma, Huan Zhang, Jinfeng Yi, Cho-Jui Hsieh",
        "EAD: Elastic-Net Attacks to Deep Neural Networks via Adversarial Examples", 2018, "1709.04114",
        "AAAI Conference on Artificial Intelligence"),
    "croce2020minimally": Paper(
        "Francesco Croce, Matthias Hein",
        "Minimally Distorted Adversarial Examples with a Fast Adaptive Boundary Attack", 2020, "1907.02044", _ICML),
    "croce2020reliable": Paper(
        "Francesco Croce, Matthias Hein",
        "Reliable Evaluation of Adversarial Robustness with an Ensemble of Diverse Parameter-Free Attacks",
        2020, "2003.01690", _ICML),
    "dong2018boosting": Paper(
        "Yinpeng Dong, Fangzhou Liao, Tianyu Pang, Hang Su, Jun Zhu, Xiaolin Hu, Jianguo Li",
        "Boosting Adversarial Attacks with Momentum", 2018, "1710.06081", _CVPR),
    "dong2019evading": Paper(
        "Yinpeng Dong, Tianyu Pang, Hang Su, Jun Zhu",
        "Evading Defenses to Transferable Adversarial Examples by Translation-Invariant Attacks",
        2019, "1904.02884", _CVPR),
    "gao2020patch": Paper(
        "Lianli Gao, Qilong Zhang, Jingkuan Song, Xianglong Liu, Heng Tao Shen",
        "Patch-wise Attack for Fooling Deep Neural Network", 2020, "2007.06765", _ECCV),
    "gao2020targeted": Paper(
        "Lianli Gao, Qilong Zhang, Jingkuan Song, Heng Tao Shen",
        "Patch-wise++ Perturbation for Adversarial Targeted Attacks", 2020, "2012.15503"),
    "goodfellow2015explaining": Paper(
        "Ian J. Goodfellow, Jonathon Shlens, Christian Szegedy",
        "Explaining and Harnessing Adversarial Examples", 2015, "1412.6572", _ICLR),
    "gowal2019alternative": Paper(
        "Sven Gowal, Jonathan Uesato, Chongli Qin, Po-Sen Huang, Timothy Mann, Pushmeet Kohli",
        "An Alternative Surrogate Loss for PGD-based Adversarial Testing", 2019, "1910.09338"),
    "ilyas2018black": Paper(
        "Andrew Ilyas, Logan Engstrom, Anish Athalye, Jessy Lin",
        "Black-box Adversarial Attacks with Limited Queries and Information", 2018, "1804.08598", _ICML),
    "kim2020torchattacks": Paper(
        "Hoki Kim", "Torchattacks: A PyTorch Repository for Adversarial Attacks", 2020, "2010.01950"),
    "krizhevsky2009learning": Paper(
        "Alex Krizhevsky", "Learning Multiple Layers of Features from Tiny Images", 2009,
        fields={"institution": "University of Toronto"}),
    "kurakin2016adversarial": Paper(
        "Alexey Kurakin, Ian Goodfellow, Samy Bengio",
        "Adversarial Examples in the Physical World", 2016, "1607.02533"),
    "lecun1998gradient": Paper(
        "Yann LeCun, Leon Bottou, Yoshua Bengio, Patrick Haffner",
        "Gradient-Based Learning Applied to Document Recognition", 1998,
        fields=_journal("Proceedings of the IEEE", 86, 11, "2278--2324")),
    "lin2020nesterov": Paper(
        "Jiadong Lin, Chuanbiao Song, Kun He, Liwei Wang, John E. Hopcroft",
        "Nesterov Accelerated Gradient and Scale Invariance for Adversarial Attacks", 2020, "1908.06281", _ICLR),
    "madry2018towards": Paper(
        "Aleksander Madry, Aleksandar Makelov, Ludwig Schmidt, Dimitris Tsipras, Adrian Vladu",
        "Towards Deep Learning Models Resistant to Adversarial Attacks", 2018, "1706.06083", _ICLR),
    "moosavi2016deepfool": Paper(
        "Seyed-Mohsen Moosavi-Dezfooli, Alhussein Fawzi, Pascal Frossard",
        "DeepFool: A Simple and Accurate Method to Fool Deep Neural Networks", 2016, "1511.04599", _CVPR),
    "salman2019provably": Paper(
        "Hadi Salman, Greg Yang, Jerry Li, Pengchuan Zhang, Huan Zhang, Ilya Razenshteyn, Sebastien Bubeck",
        "Provably Robust Deep Learning via Adversarially Trained Smoothed Classifiers", 2019, "1906.04584",
        "Advances in Neural Information Processing Systems"),
    "schwinn2021exploring": Paper(
        "Leo Schwinn, Rene Raab, An Nguyen, Dario Zanca, Bjoern Eskofier",
        "Exploring Misclassifications of Robust Neural Networks to Enhance Adversarial Attacks", 2021, "2105.10304"),
    "tramer2018ensemble": Paper(
        "Florian Tramèr, Alexey Kurakin, Nicolas Papernot, Ian Goodfellow, Dan Boneh, Patrick McDaniel",
        "Ensemble Adversarial Training: Attacks and Defenses", 2018, "1705.07204", _ICLR),
    "uesato2018adversarial": Paper(
        "Jonathan Uesato, Brendan O'Donoghue, Aaron van~den~Oord, Pushmeet Kohli",
        "Adversarial Risk and the Dangers of Evaluating Against Weak Attacks", 2018, "1802.05666", _ICML),
    "wang2021enhancing": Paper(
        "Xiaosen Wang, Kun He",
        "Enhancing the Transferability of Adversarial Attacks through Variance Tuning", 2021, "2103.15571", _CVPR),
    "wong2020fast": Paper(
        "Eric Wong, Leslie Rice, J. Zico Kolter",
        "Fast Is Better than Free: Revisiting Adversarial Training", 2020, "2001.03994", _ICLR),
    "xie2019improving": Paper(
        "Cihang Xie, Zhishuai Zhang, Yuyin Zhou, Song Bai, Jianyu Wang, Zhou Ren, Alan Yuille",
        "Improving Transferability of Adversarial Examples with Input Diversity", 2019, "1803.06978", _CVPR),
    "zhang2019theoretically": Paper(
        "Hongyang Zhang, Yaodong Yu, Jiantao Jiao, Eric P. Xing, Laurent El~Ghaoui, Michael I. Jordan",
        "Theoretically Principled Trade-off between Robustness and Accuracy", 2019, "1901.08573", _ICML),
    "zimmermann2019comment": Paper(
        "R. Zimmermann",
        "Comment on ``Adv-BNN: Improved Adversarial Defense through Robust Bayesian Neural Network''",
        2019, "1907.00895"),
}
# fmt: on

ATTACK_PAPERS = {
    "fgsm": ("FGSM", "goodfellow2015explaining"),
    "ffgsm": ("FGSM from a random start", "wong2020fast"),
    "bim": ("BIM", "kurakin2016adversarial"),
    "rfgsm": ("R+FGSM", "tramer2018ensemble"),
    "pgd": ("PGD", "madry2018towards"),
    "pgdl2": ("ℓ₂ PGD", "madry2018towards"),
    "upgd": ("PGD with momentum on the margin loss", "madry2018towards"),
    "eotpgd": ("EOT-PGD", "zimmermann2019comment"),
    "tpgd": ("PGD on the KL divergence", "zhang2019theoretically"),
    "mifgsm": ("MI-FGSM", "dong2018boosting"),
    "nifgsm": ("NI-FGSM", "lin2020nesterov"),
    "sinifgsm": ("SI-NI-FGSM", "lin2020nesterov"),
    "vmifgsm": ("VMI-FGSM", "wang2021enhancing"),
    "vnifgsm": ("VNI-FGSM", "wang2021enhancing"),
    "difgsm": ("DI-FGSM", "xie2019improving"),
    "tifgsm": ("TI-FGSM", "dong2019evading"),
    "pifgsm": ("PI-FGSM", "gao2020patch"),
    "pifgsmpp": ("PI-FGSM++", "gao2020targeted"),
    "jitter": ("Jitter", "schwinn2021exploring"),
    "pgdrs": ("PGD for smoothed classifiers", "salman2019provably"),
    "pgdrsl2": ("ℓ₂ PGD for smoothed classifiers", "salman2019provably"),
    "apgd": ("APGD", "croce2020reliable"),
    "apgdt": ("targeted APGD", "croce2020reliable"),
    "fab": ("FAB", "croce2020minimally"),
    "cw": ("the Carlini-Wagner attack", "carlini2017towards"),
    "deepfool": ("DeepFool", "moosavi2016deepfool"),
    "eaden": ("EAD", "chen2018ead"),
    "square": ("Square Attack", "andriushchenko2020square"),
    "spsa": ("SPSA", "uesato2018adversarial"),
}
"""For each attack of torchattacks: what papers call it, and its own paper."""
DATA_PAPERS = {
    "cifar10": ("CIFAR-10", "krizhevsky2009learning"),
    "cifar100": ("CIFAR-100", "krizhevsky2009learning"),
    "mnist": ("MNIST", "lecun1998gradient"),
    "digits": ("scikit-learn's digits", None),
}
