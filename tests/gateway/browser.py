"""Chromium, as the tests drive it. Screenshots are left in pytest's temporary folder."""

from desk import wait_until


class Browser:
    def __init__(self, driver, folder):
        self.driver, self.folder = driver, folder

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def text(self, selector="body"):
        return self.run("return document.querySelector(arguments[0])?.innerText ?? ''", selector)

    def sees(self, words, selector="body"):
        assert wait_until(lambda: words in self.text(selector)), self.text()

    def look(self, name):
        self.driver.save_screenshot(self.folder / f"{name}.png")
        assert self.run("return document.documentElement.scrollWidth <= innerWidth"), name

    def sign_in(self, url, token):
        self.driver.delete_all_cookies()
        self.driver.get(url)
        self.find("#token").send_keys(token + "\n")
        self.find("header form")

    def say(self, text):
        assert wait_until(lambda: self.run("return !document.getElementById('send').disabled"))
        self.run("document.getElementById('text').value = arguments[0]", text)
        self.find("#send").click()
